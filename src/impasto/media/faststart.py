"""Moves an MP4's index ahead of its media, so that it plays while it downloads.

FFmpeg's own `faststart` opens the file again by name, and so needs a disk and a descriptor. This works in memory.
"""

import struct
from collections.abc import Iterator

import numpy as np

from impasto.errors import OutputError

_PARENTS = (b"moov", b"trak", b"mdia", b"minf", b"stbl")  # the boxes on the way to a track's chunk offsets


def faststart(mp4: memoryview) -> bytes:
    """Return the bytes that FFmpeg's `faststart` gives, from an MP4 that it wrote without."""
    if len(mp4) >= 2**32 - 2**26:  # with room for the index, as the offsets have 32 bits
        raise OutputError("the video comes to 4 GB or more; ask for a smaller or shorter one")
    (_, header), *middle, (_, last) = _boxes(mp4)
    index = memoryview(bytearray(last))
    _shift_offsets(index, len(index))
    return b"".join([header, index, *(box for _, box in middle)])


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while data:
        size, kind = struct.unpack_from(">I4s", data)
        yield kind, data[:size]
        data = data[size:]


def _shift_offsets(data: memoryview, distance: int) -> None:
    for kind, box in _boxes(data):
        if kind in _PARENTS:
            _shift_offsets(box[8:], distance)
        elif kind == b"stco":
            np.frombuffer(box[16:], ">u4")[:] += distance
