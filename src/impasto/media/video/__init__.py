"""Decodes an input video as a player shows it: upright, in sRGB, with square pixels and at a constant frame rate."""

from impasto.media.video.reader import MAX_DECODED_BYTES, MAX_FRAMES, InputVideo, read_video

__all__ = ["MAX_DECODED_BYTES", "MAX_FRAMES", "InputVideo", "read_video"]
