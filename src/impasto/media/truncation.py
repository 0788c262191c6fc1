"""Finds a file that was cut short, from the lengths that it states. FFmpeg would simply end where the file does."""

import os
from typing import BinaryIO

_MAX_BOXES = 100_000
_MP4_STARTS = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_EBML_MAGIC = b"\x1a\x45\xdf\xa3"
_ASF_MAGIC, _ASF_PROPERTIES = bytes.fromhex("3026b275"), bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MXF_MAGIC = bytes.fromhex("060e2b34")
_HEADER_BYTES = _OGG_PAGE_BYTES = 2**16
_UNKNOWN_SIZE = 0x7F000000  # a program that writes a WAV to a pipe states about 2 or 4 GB


def is_truncated(file: BinaryIO) -> bool:
    """Say whether a file is shorter than it says. Some formats, such as MPEG-TS, state no size."""
    position, size = file.tell(), file.seek(0, os.SEEK_END)
    try:
        file.seek(0)
        head = file.read(8)
        if head[:4] in (b"RIFF", b"FORM"):
            stated = int.from_bytes(head[4:], "little" if head[:4] == b"RIFF" else "big")
            return size < stated < _UNKNOWN_SIZE  # some writers count the first 8 bytes, which they should not
        if head[:4] == _EBML_MAGIC:
            return size < _end_of_segment(file)
        if head[:4] == b"OggS":
            return _ends_within_a_page(file, size)
        if head[:4] in (_ASF_MAGIC, _MXF_MAGIC):
            return size < _size_in_header(head + file.read(_HEADER_BYTES))
        return head[4:] in _MP4_STARTS and size < _end_of_boxes(file, size)
    finally:
        file.seek(position)


def _end_of_boxes(file: BinaryIO, size: int) -> int:
    end = 0
    for _ in range(_MAX_BOXES):
        file.seek(end)
        head = file.read(16)
        length = int.from_bytes(head[:4])
        length = int.from_bytes(head[8:]) if length == 1 else length
        if length < 8 or (end + length > size and head[4:8] not in (b"mdat", b"moov", b"moof")):
            break  # the last box may leave its length open, and cameras append data of their own
        if (end := end + length) >= size:
            break
    return end


def _ends_within_a_page(file: BinaryIO, size: int) -> bool:
    file.seek(max(0, size - _OGG_PAGE_BYTES))
    _, start, rest = file.read().rpartition(b"OggS\0")
    page = start + rest
    lengths = page[27 : 27 + int.from_bytes(page[26:27])]  # of its segments, after a header of 27 bytes
    return len(page) < 27 + len(lengths) + sum(lengths)


def _size_in_header(header: bytes) -> int:
    """Return the size that a WMV or WMA states, or the offset of an MXF's footer."""
    if header.startswith(_ASF_MAGIC):
        return int.from_bytes(header.partition(_ASF_PROPERTIES)[2][24:32], "little")
    length = int.from_bytes(header[16:17])
    start = 17 + max(0, length - 0x80)  # past the first partition's key and length
    return int.from_bytes(header[start + 24 : start + 32])


def _end_of_segment(file: BinaryIO) -> int:
    file.seek(4)
    file.seek(_ebml_size(file) + 4, os.SEEK_CUR)  # past the header and the segment's id
    return _ebml_size(file) + file.tell()


def _ebml_size(file: BinaryIO) -> int:
    """Read a size, whose first set bit marks its width. One that is unknown, as in a live recording, gives 0."""
    first = file.read(1)
    width = 9 - int.from_bytes(first).bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(first + file.read(width - 1)) & unknown
    return 0 if size == unknown or size >> 40 else size
