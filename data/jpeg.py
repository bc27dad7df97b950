"""The quick way to decode the JPEG files that need nothing more. `images.decode` reads all others."""

import numpy as np
import simplejpeg

SIGNATURE, END = b"\xff\xd8", b"\xff\xd9"
START_OF_SCAN, EXIF_OR_XMP = 0xDA, 0xE1
MAX_PIXELS = 64_000_000


def _may_be_turned(data: bytes) -> bool:
    """Whether it has a segment that could hold an orientation, or segments that cannot be followed."""
    at = len(SIGNATURE)
    while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] != EXIF_OR_XMP:
        if data[at + 1] == START_OF_SCAN:
            return False
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return True


def plain_size(data: bytes) -> tuple[int, int] | None:
    """The height and width, if it is a JPEG in grey or colour that is upright as it is."""
    if not data.startswith(SIGNATURE) or _may_be_turned(data):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    return (height, width) if colours in ("Gray", "YCbCr") and height * width <= MAX_PIXELS else None


def decode_plain(data: bytes, channels: int, size: tuple[int, int] | None = None) -> np.ndarray | None:
    """uint8 `[height, width, channels]`, if it is a plain JPEG with no fault, and of any `size` given."""
    if not (own := plain_size(data)) or own != (size or own):
        return None
    try:
        return simplejpeg.decode_jpeg(data, "GRAY" if channels == 1 else "RGB")
    except ValueError:
        return None
