"""Image files to pixels. Preparing, indexing, training and predicting all go through here."""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from pmoe.errors import UserError

MAX_PIXELS = 64_000_000
MAX_BYTES = 256 * 2**20
# Named, because Pillow would hand some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "PPM", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
ENDINGS = frozenset(
    ("jpg", "jpeg", "jpe", "jfif", "png", "ppm", "pgm", "pbm", "webp", "bmp", "gif", "tif", "tiff", "avif")
)

# Our own limit is lower, and its message is the only one wanted.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def refuse_html(start: bytes, name: str) -> None:
    if any(tag in start[:256].lower() for tag in (b"<!doctype html", b"<html")):
        raise UserError(
            f"{name} is an HTML page, probably a quota or login page saved by a failed download; "
            "download it again"
        )


def refuse_large(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{name} has {size:,} bytes, past the limit of {MAX_BYTES:,}; shrink or remove it")


def decode(data: bytes, name: str, size: tuple[int, int] | None = None) -> Image.Image:
    """Upright, 8 bits deep, grey or RGB. A JPEG much larger than `size` is shrunk while it is decoded."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if size:
            image.draft(None, (2 * max(size), 2 * max(size)))
        ImageOps.exif_transpose(image, in_place=True)
        return _eight_bits(image)
    except Image.DecompressionBombError:
        raise UserError(f"{name} is past the limit of {MAX_PIXELS:,} pixels; shrink or remove it") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        refuse_html(data, name)
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise UserError(f"{name} is not a readable image ({cause}); replace or remove it") from None


def _eight_bits(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range")
    if image.mode.startswith("I"):
        # Pillow's conversion would clip 16-bit values at 255, leaving white.
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        # The colour under a transparent pixel is arbitrary. Viewers show white.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def fit(image: Image.Image, shape: tuple[int, int, int]) -> np.ndarray:
    """The centre of the image, scaled to fill `shape`, as uint8 `[channels, height, width]`."""
    channels, height, width = shape
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def pixels(data: bytes, name: str, shape: tuple[int, int, int]) -> np.ndarray:
    return fit(decode(data, name, shape[1:]), shape)
