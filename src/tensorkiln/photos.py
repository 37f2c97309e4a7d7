"""Turning photos, in any format that Pillow reads, into a model's input."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import BuildError

if TYPE_CHECKING:
    from PIL import Image

    from tensorkiln.ir.sizes import Size

# Pillow only identifies the first five, and has Ghostscript run the last.
_OTHER_FORMATS = ("BUFR", "GRIB", "HDF5", "MPEG", "WMF", "EPS")
# Photos that Pillow can't read, or not without a plugin. They count as unreadable, where other files are passed over.
_RARE_SUFFIXES = ".arw .avif .cr2 .cr3 .dcm .dng .exr .hdr .heic .heif .jxl .nef .orf .raf .raw .rw2 .webp"
IMAGENET = "crop=0.875,rgb,scale=1/255,mean=0.485:0.456:0.406,std=0.229:0.224:0.225"


def _formats() -> list[str]:
    from PIL import Image

    Image.init()
    return [name for name in Image.ID if name not in _OTHER_FORMATS]


@functools.cache
def suffixes() -> frozenset[str]:
    from PIL import Image

    formats = {*_formats(), "MPO"}  # The JPEG plugin opens those.
    known = (suffix for suffix, name in Image.registered_extensions().items() if name in formats)
    return frozenset((*known, *_RARE_SUFFIXES.split()))


def is_recognised(path: Path) -> bool:
    """By its contents, whatever its name."""
    from PIL import Image

    if not path.is_file():
        return False
    try:
        Image.open(path, formats=_formats()).close()
    except Exception:  # Pillow's decoders raise many types.
        return False
    return True


@dataclass(frozen=True)
class Preprocess:
    """How a photo is fitted to the input, whose values are then (pixel * scale - mean) / std."""

    mode: Literal["resize", "crop", "letterbox"] = "resize"
    crop_share: float = 1.0
    letterbox_grey: int = 114
    order: Literal["rgb", "bgr"] = "rgb"
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    frame_order: Literal["rgb", "bgr"] = "rgb"
    """That of the frames that an engine is given. Photos are always read as RGB."""

    @staticmethod
    def parse(text: str) -> Preprocess:
        """Read options joined by commas. Raises BuildError."""
        fields: dict[str, Any] = {}
        for option in text.split(","):
            found = _option_fields(option.lower().replace(" ", ""))
            if not found or found.keys() & fields.keys():
                raise BuildError(
                    f"The preprocess option {option!r} {'clashes with an earlier one' if found else 'is not valid'}. "
                    "Give resize, crop[=a share up to 1] or letterbox[=a grey from 0 to 255]; rgb or bgr; scale=N; "
                    "mean= and std= (not 0) with one number or three; and for frames, from=rgb or from=bgr. "
                    f"For ImageNet: {IMAGENET}"
                )
            fields |= found
        return Preprocess(**fields)

    def check(self, name: str, dtype: DType, shape: tuple[int, ...]) -> None:
        """Raise BuildError unless photos can be made into this input."""
        if len(shape) != 4 or not {shape[1], shape[3]} & {1, 3} or not (dtype.is_float or dtype is DType.UINT8):
            raise BuildError(
                f"Photos need a float or uint8 input, NCHW or NHWC with 1 or 3 channels, but {name!r} is {dtype} of "
                f"shape {shape}. Give it arrays instead."
            )
        if shape[channel_axis(shape)] < max(len(self.mean), len(self.std)):
            raise BuildError(f"Input {name!r} has one channel, but mean or std has three numbers. Give one.")
        if dtype is DType.UINT8 and ({self.scale, *self.std} != {1} or any(self.mean)):
            raise BuildError(f"Input {name!r} is uint8, so it takes pixels as they are. Leave out scale, mean and std.")

    def read(self, path: Path, dtype: DType, shape: tuple[int, ...]) -> Array:
        """A photo as one sample of an input that passes `check`. Raises OSError or ValueError if it is unreadable."""
        channels, height, width = _chw(shape)
        return self._sample(self._fitted(_decoded(path, channels), height, width), dtype, shape)

    def prepare(self, frame: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
        """A frame as one sample. Like an engine, it rounds to grey levels once, and not after each axis."""
        from PIL import Image

        _, height, width = _chw(shape)
        planes = np.moveaxis(frame[..., :: -1 if self.frame_order == "bgr" else 1], 2, 0).astype(np.float32)
        fitted = [self._fitted(Image.fromarray(plane), height, width) for plane in planes]
        return self._sample(np.rint(np.concatenate(fitted, 2)), dtype, shape)

    def _sample(self, rgb: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
        pixels = rgb[..., :: -1 if self.order == "bgr" else 1]
        if dtype.is_float:
            pixels = (pixels * float(self.scale) - np.array(self.mean)) / np.array(self.std)
        return pixels.transpose(2, 0, 1) if channel_axis(shape) == 1 else pixels

    def read_frame(self, path: Path, channels: int) -> Array:
        """A photo as one frame, for an engine that does the rest. Raises as `read` does."""
        image = _decoded(path, channels)
        pixels = np.asarray(image).reshape(image.height, image.width, channels)
        return pixels[..., :: -1 if self.frame_order == "bgr" else 1]

    def _fitted(self, image: Image.Image, height: int, width: int) -> Array:
        from PIL import Image

        channels, size, box = len(image.getbands()), (width, height), None
        if self.mode == "crop":
            kept = self.crop_share / max(width / image.width, height / image.height)
            left, top = max(image.width - width * kept, 0) / 2, max(image.height - height * kept, 0) / 2
            box = (left, top, image.width - left, image.height - top)
        elif self.mode == "letterbox":
            across, down = map(int, letterboxed(image.size, size, np.clip))
            size = across, down
        canvas = Image.new(image.mode, (width, height), (self.letterbox_grey,) * channels)
        canvas.paste(
            image.resize(size, Image.Resampling.BILINEAR, box), ((width - size[0]) // 2, (height - size[1]) // 2)
        )
        return np.asarray(canvas).reshape(height, width, channels)


def letterboxed(given: Sequence[Size], wanted: Sequence[int], clamp: Callable[..., Any]) -> list[Any]:
    """The sides of an image that is scaled to just fit, rounded half to even. `clamp` suits the kind of sizes."""

    def side(axis: int) -> Any:
        above, below = given[axis] * wanted[1 - axis], given[1 - axis]
        return clamp((2 * above + below - 1 + above // below % 2) // (2 * below), 1, wanted[axis])

    return [side(0), side(1)]


def _decoded(path: Path, channels: int) -> Image.Image:
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path, formats=_formats()) as opened:
            image = ImageOps.exif_transpose(opened)
    except UnidentifiedImageError:
        raise ValueError("it is in no format that Pillow reads") from None
    except OSError:
        raise
    except Exception as error:  # Pillow's decoders raise many types.
        raise ValueError(str(error)) from error
    if image.mode.startswith(("I", "F")):  # Pillow would clip these, not scale them.
        image = Image.fromarray(_as_bytes(np.asarray(image)))
    return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB" if channels == 3 else "L")


def _as_bytes(grey: Array) -> Array:
    """Integers are of 16 bits. Floats go up to 1, or else to 255."""
    white = 65535 if grey.dtype.kind != "f" else 1 if grey.max() <= 1 else 255
    if not 0 <= grey.min() <= grey.max() <= white:
        raise ValueError(f"its pixels are not from 0 to {white}, so it must be given as an array")
    pixels: Array = np.rint(grey * (255 / white)).astype(np.uint8)
    return pixels


def channel_axis(shape: Sequence[Size]) -> int:
    return 1 if shape[1] in (1, 3) else 3


def _chw(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[1:] if channel_axis(shape) == 1 else (shape[3], *shape[1:3])


def _option_fields(option: str) -> dict[str, Any]:
    """The fields of Preprocess that one option sets; none if it is not valid."""
    key, equals, value = option.partition("=")
    if key == "from" and value in ("rgb", "bgr"):
        return {"frame_order": value}
    try:
        ratios = [number.split("/", 1) if "/" in number else (number, "1") for number in value.split(":") if equals]
        numbers = tuple(float(above) / float(below) for above, below in ratios)
    except (ValueError, ZeroDivisionError):
        return {}
    match key, numbers:
        case _ if not all(map(math.isfinite, numbers)):
            return {}
        case "resize" | "crop" | "letterbox", []:
            return {"mode": key}
        case "rgb" | "bgr", []:
            return {"order": key}
        case "crop", [share] if 0 < share <= 1:
            return {"mode": key, "crop_share": share}
        case "letterbox", [grey] if grey in range(256):
            return {"mode": key, "letterbox_grey": int(grey)}
        case "scale", [scale] if scale:
            return {key: scale}
        case "mean" | "std", [_] | [_, _, _] if key == "mean" or all(numbers):
            return {key: numbers}
    return {}
