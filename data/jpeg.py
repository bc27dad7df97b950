"""The quick way to decode the JPEG files that need nothing more. `images.decode` reads all others."""

import numpy as np
import simplejpeg

SIGNATURE, END = b"\xff\xd8", b"\xff\xd9"
BASELINE_FRAME, START_OF_SCAN, EXIF_OR_XMP = 0xC0, 0xDA, 0xE1
HEIGHT_IN_FRAME = 5
COLOUR_REACH = 4
"""Rows below a pixel from which its colour may be interpolated."""
MAX_PIXELS = 64_000_000


def _segments(data: bytes) -> dict[int, int]:
    """Where each kind of segment is, as far as they can be followed towards the first scan."""
    places, at = dict[int, int](), len(SIGNATURE)
    while at + 4 <= len(data) and data[at] == 0xFF and START_OF_SCAN not in places:
        places[data[at + 1]] = at
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return places


def plain_size(data: bytes) -> tuple[int, int] | None:
    """The height and width, if it is a JPEG in grey or colour with no segment that could turn it."""
    segments = _segments(data) if data.startswith(SIGNATURE) else {}
    if START_OF_SCAN not in segments or EXIF_OR_XMP in segments:
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    return (height, width) if colours in ("Gray", "YCbCr") and height * width <= MAX_PIXELS else None


def decode_plain(data: bytes, channels: int, strict: bool = True) -> np.ndarray | None:
    """Of a file with a `plain_size`: uint8 `[height, width, channels]`, or None if it has a fault."""
    try:
        return simplejpeg.decode_jpeg(data, "GRAY" if channels == 1 else "RGB", strict=strict)
    except ValueError:
        return None


def decode_top(data: bytes, channels: int, rows: int) -> np.ndarray | None:
    """Likewise at least its first rows, if it has been decoded whole before, and so is not cut short.

    Told that the image is lower, libjpeg stops early, with a warning about the data that is left.
    """
    if frame := _segments(data).get(BASELINE_FRAME):
        at = frame + HEIGHT_IN_FRAME
        height = min(rows + COLOUR_REACH, int.from_bytes(data[at : at + 2]))
        data = b"".join((data[:at], height.to_bytes(2), memoryview(data)[at + 2 :]))
    return decode_plain(data, channels, strict=False)
