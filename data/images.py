"""Image files to pixels. Preparing, indexing, training and predicting all go through here."""

import hashlib
import io
import re
import struct
import warnings
import zlib
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from pmoe.data import jpeg
from pmoe.data.jpeg import MAX_PIXELS
from pmoe.errors import UserError

MAX_BYTES = 256 * 2**20
# Named, because Pillow would hand some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "PPM", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
ENDINGS = frozenset(
    ("jpg", "jpeg", "jpe", "jfif", "png", "ppm", "pgm", "pbm", "webp", "bmp", "gif", "tif", "tiff", "avif")
)
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
HASHED_SIDE = 128
LARGEST_RAW_SIDE = 128
"""By default larger images are stored as JPEG files, and whole."""
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

Decoded = Image.Image | np.ndarray
"""An upright image, grey or RGB; or, if it is deeper than 8 bits, its values as `[height, width, ...]`."""
PixelRange = tuple[float, float]
"""The values of deep images that become black and white."""

# Our own limit is lower than Pillow's, and faults in metadata are none of the user's concern.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


def refuse_html(start: bytes, name: str) -> None:
    if re.match(rb"(?is)(\xef\xbb\xbf)?\s*(<.*)?<(!doctype )?html", start[:256]):
        raise UserError(
            f"{name} is an HTML page, probably a quota or login page saved by a failed download; "
            "download it again"
        )


def refuse_large(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{name} has {size:,} bytes, past the limit of {MAX_BYTES:,}; shrink or remove it")


def decode(data: bytes, name: str, size: tuple[int, int] | None = None) -> Decoded:
    """A JPEG much larger than `size` is shrunk while it is decoded."""
    try:
        try:
            return _decode(data, size)
        except (OSError, SyntaxError, ValueError):
            if data.startswith(PNG_SIGNATURE):
                return _decode(_png_without_metadata(data), size)
            if data.startswith(jpeg.SIGNATURE):
                # If only its end mark is missing, what follows the data makes no difference.
                ended, padded = (_decode(data + tail + jpeg.END, size) for tail in (b"", b"U" * 64))
                if np.array_equal(np.asarray(ended), np.asarray(padded)):
                    return ended
            raise
    except Image.DecompressionBombError:
        raise UserError(f"{name} is past the limit of {MAX_PIXELS:,} pixels; shrink or remove it") from None
    except Exception as error:  # Pillow's parsers raise whatever a damaged file leads them to.
        refuse_html(data, name)
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise UserError(f"{name} is not a readable image ({cause}); replace or remove it") from None


def _decode(data: bytes, size: tuple[int, int] | None) -> Decoded:
    file = Image.open(io.BytesIO(data), formats=FORMATS)
    if file.width * file.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if size:
        file.draft(None, (2 * max(size), 2 * max(size)))
    args: Any = file.tile[0].args if file.tile else None
    if file.format == "PPM" and file.mode == "RGB" and file.tile[0].codec_name == "ppm" and args[-1] > 255:
        values = np.frombuffer(data, ">u2", 3 * file.width * file.height, file.tile[0].offset)
        return (values * (65535 / args[-1])).round().astype(np.uint16).reshape(file.height, file.width, 3)
    deep_colour = file.format in ("PNG", "TIFF") and file.mode in ("RGB", "RGBA") and ";16" in str(args)
    white_is_zero = getattr(file, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    image = _upright(file)
    if deep_colour:
        return np.asarray(image).astype(np.uint16) << 8 | _low_bytes(data)
    if image.mode.startswith(("I", "F")):
        return ~np.asarray(image) if white_is_zero and image.mode.startswith("I;16") else np.asarray(image)
    return _opaque(image)


def _upright(image: ImageFile.ImageFile) -> Image.Image:
    image.load()
    # Not `exif_transpose`, which writes all the other tags anew, and fails on any that is malformed.
    with suppress(Exception):
        return image.transpose(UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
    return image


def _low_bytes(data: bytes) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low one."""

    def swapped(mode: str) -> str:
        return mode[:-1] + ("L" if mode.endswith("B") else "B")

    image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.tile[0].args == "LA;16B":
        # Grey with alpha has no other order, but its four bytes can be read as colour.
        image.tile = [image.tile[0]._replace(args="RGBA")]
        return np.asarray(_upright(image))[..., [1, 1, 1, 3]]
    image.tile = [
        tile._replace(args=(swapped(args[0]), *args[1:]) if isinstance(args, tuple) else swapped(str(args)))
        for tile, args in ((tile, tile.args) for tile in image.tile)
    ]
    return np.asarray(_upright(image))


def _png_without_metadata(data: bytes) -> bytes:
    """Viewers pass over an optional chunk that is damaged or huge, where Pillow refuses the image."""
    chunks, at = [PNG_SIGNATURE], len(PNG_SIGNATURE)
    while at + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        chunk = data[at : (at := at + 12 + length)]
        intact = zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]
        if kind[:1].isupper() or (kind in (b"tRNS", b"eXIf") and intact):
            chunks.append(chunk)
    return b"".join(chunks)


def _opaque(image: Image.Image) -> Image.Image:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        # The colour under a transparent pixel is arbitrary. Viewers show white.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def default_range(floats: bool) -> PixelRange:
    return (0, 1) if floats else (0, 2**16)


def eight_bits(image: Decoded, pixel_range: PixelRange | None) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    low, high = pixel_range or default_range(image.dtype.kind == "f")
    values = np.nan_to_num((image.astype(np.float64) - low) * (256 / (high - low))).clip(0, 255)
    if image.shape[2:] == (4,):
        values[..., 3] = image[..., 3] >> 8
    return _opaque(Image.fromarray(values.astype(np.uint8)))


def content_hash(image: Decoded) -> int:
    """Equal for files with the same pixels, whatever their names, formats and metadata."""
    if isinstance(image, Image.Image) and min(image.size) >= 2 * HASHED_SIDE:
        # Averaging is several times as quick as hashing.
        image = image.reduce(min(image.size) // HASHED_SIDE)
    values = np.asarray(image)
    if values.ndim == 3 and np.array_equal(values[0, :, 0], values[0, :, 1]) and not np.diff(values).any():
        # A grey image that was saved in colour.
        values = values[..., 0]
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    return int.from_bytes(hashlib.sha256(str(values.shape).encode() + values.data).digest()[:8])


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def channels_first(image: Image.Image) -> np.ndarray:
    """uint8 `[channels, height, width]`, as a view in which each pixel's channels stay together."""
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def fit(image: Image.Image, shape: tuple[int, int, int]) -> np.ndarray:
    """The centre of the image, scaled to fill `shape`, as uint8 `[channels, height, width]`."""
    channels, height, width = shape
    image = with_channels(image, channels)
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return channels_first(image)


def pixels(data: bytes, name: str, shape: tuple[int, int, int], pixel_range: PixelRange | None) -> np.ndarray:
    if jpeg.plain_size(data) == shape[1:] and (plain := jpeg.decode_plain(data, shape[0])) is not None:
        return plain.transpose(2, 0, 1)
    return fit(eight_bits(decode(data, name, shape[1:]), pixel_range), shape)
