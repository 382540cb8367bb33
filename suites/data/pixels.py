"""From image files of any depth, size and transparency to 8-bit RGB of one size."""

import io
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from psgd_bench.common.memory import require_memory
from psgd_bench.suites.data.image_files import ImageFile, ImageSource

# Pillow knows more, but some of those are documents, and one starts another program.
_FORMATS = ["PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "DIB", "TGA"]
_DEEP_MODES = ("I", "F")  # and those that start so: one channel of 16 or 32 bits
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF's orientations that swap the axes
_GROUNDS = (255, 0, 128)  # Shades for a clear ground, the likeliest first.
_VISIBLE_CONTRAST = 32


@contextmanager
def _opened(file: ImageFile, stream: IO[bytes]) -> Iterator[Image.Image]:
    Image.init()
    try:
        image = Image.open(io.BytesIO(stream.read()), formats=[name for name in _FORMATS if name in Image.OPEN])
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # A camera's second frame is a preview.
            raise ValueError("it has several frames")
        yield image
    except Image.UnidentifiedImageError:
        raise ValueError(f"{file} is not a readable image") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{file} is not a readable image: {error}") from None


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(_DEEP_MODES)


def _contrasts(image: Image.Image) -> np.ndarray:
    """How far what is drawn stands out from each of the grounds, at most. Infinite if nothing is clear or drawn."""
    pixels = np.asarray(image.convert("RGBA"))
    alpha = pixels[..., 3]
    if alpha.min() == alpha.max():
        return np.full(len(_GROUNDS), np.inf)
    ink = pixels[alpha > alpha.max() // 2][:, :3].astype(np.int16)
    return np.array([np.abs(ink - ground).max() for ground in _GROUNDS])


@dataclass
class _Conversion:
    """It is the same for all images of a set, so that it tells a model nothing."""

    size: tuple[int, int]
    # The values of deep images that become 0 and 255.
    black: float
    white: float
    ground: int

    def __call__(self, image: Image.Image) -> np.ndarray:
        """(3, H, W)"""
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
        if _is_deep(image):
            values = np.asarray(image).astype(np.float64)
            shades = np.rint((values - self.black) * (255 / (self.white - self.black))).astype(np.uint8)
            if np.ptp(values) and not np.ptp(shades):
                raise ValueError(f"its values are lost in the set's range of {self.black:g} to {self.white:g}")
            image = Image.fromarray(shades)
        elif image.has_transparency_data:
            ground = Image.new("RGBA", image.size, (*[self.ground] * 3, 255))
            image = Image.alpha_composite(ground, image.convert("RGBA"))
        return np.asarray(image.convert("RGB").resize(self.size)).transpose(2, 0, 1)


def _deep_range(low: float, high: float, beside_8_bits: bool) -> tuple[float, float]:
    """The usual full scale that holds the values; or, if they fill less than half of it, their own range."""
    full = next((scale for scale in (1, 255, 65535) if 0 <= low <= high <= scale), None)
    if full and (beside_8_bits or 2 * (high - low) >= full):
        return 0, full
    return low, high if high > low else low + 1


def _survey(source: ImageSource) -> _Conversion:
    """Only deep and transparent images have to be decoded for this."""
    sizes, ranges, contrasts = {}, [], np.full(len(_GROUNDS), np.inf)
    for file, stream in source.opened():
        with _opened(file, stream) as image:
            width, height = image.size
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            sizes[file] = (height, width) if is_turned else (width, height)
            if _is_deep(image):
                values = np.asarray(image)
                if not np.isfinite(values).all():
                    raise ValueError("it has values that aren't finite")
                ranges.append((float(values.min()), float(values.max())))
            elif image.has_transparency_data:
                contrasts = np.minimum(contrasts, _contrasts(image))
    commonest = Counter(sizes[file] for file in source.files).most_common(1)[0][0]
    low, high = (np.min(ranges), np.max(ranges)) if ranges else (0, 255)
    ground = _GROUNDS[int(np.minimum(contrasts, _VISIBLE_CONTRAST).argmax())]
    return _Conversion(commonest, *_deep_range(low, high, len(ranges) < len(sizes)), ground)


def decode_images(source: ImageSource, order: list[ImageFile]) -> np.ndarray:
    """The files of `order`, as (N, 3, H, W) bytes. Only one is held in any other form at a time."""
    convert, rows = _survey(source), {file: row for row, file in enumerate(order)}
    width, height = convert.size
    require_memory(3 * width * height * len(order), f"its {len(order):,} images of {width}×{height}")
    pixels = np.empty((len(order), 3, height, width), np.uint8)
    for file, stream in source.opened():
        with _opened(file, stream) as image:
            pixels[rows[file]] = convert(image)
    return pixels
