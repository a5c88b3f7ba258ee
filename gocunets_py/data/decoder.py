"""The one image decoder, for training and prediction alike.

Run as a script, it is a worker process. It imports nothing from this package, so that it starts in a few hundredths
of a second.
"""

import contextlib
import json
import math
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
MAX_PIXELS = 100_000_000
GREY_MODES = ("1", "L", "LA", "La", "I", "I;16", "I;16B", "I;16L", "I;16N", "F")

_TOO_LARGE = f"it is larger than the limit of {MAX_PIXELS // 10**6} megapixels"
_ORIENTATION = 0x0112
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_OVERSAMPLING = 3  # a JPEG is decoded at a reduced scale only down to this many times the size that is needed


class Target(NamedTuple):
    channels: int
    height: int
    width: int
    crop: float
    interpolation: str


def decode_all(paths: Sequence[str], target: Target) -> tuple[bytes, list[str | None]]:
    """The readable images' pixels, each as `(height, width, channels)` bytes; and for each path its fault, or None."""
    pixels, faults = [], list[str | None]()
    with warnings.catch_warnings(action="ignore"):  # Pillow's are about metadata, and a limit lower than ours
        for path in paths:
            try:
                pixels.append(_decode(path, target))
                faults.append(None)
            except Exception as error:  # on damaged files, Pillow's readers raise a dozen kinds
                faults.append(_reason(error))
    return b"".join(pixels), faults


def measure(path: str) -> tuple[bool, int, int] | None:
    """Whether the image is grey, and its height and width when upright, from its header. None if that is unreadable."""
    try:
        with warnings.catch_warnings(action="ignore"), _open(path) as image:
            # Pillow turns a TIFF itself, and would decode all of a PNG in search of a late orientation.
            known = image.format != "TIFF" and "exif" in image.info
            sideways = known and _orientation(image) > 4
            return image.mode in GREY_MODES, image.size[not sideways], image.size[sideways]
    except Exception:
        return None


@contextlib.contextmanager
def _open(path: str) -> Iterator["Image"]:
    from PIL import Image

    # Given a path, Pillow maps a plain TIFF into memory, and then scrambles it if it is stored sideways.
    with open(path, "rb") as file, Image.open(file, formats=FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(_TOO_LARGE)
        yield image


def _decode(path: str, target: Target) -> bytes:
    from PIL.Image import Transpose

    with _open(path) as image:
        whole = image.size
        needed = math.ceil(_OVERSAMPLING * max(target.height, target.width) / target.crop)
        image.draft(None, (needed, needed))
        image.load()
        orientation = _orientation(image)
        plain = _plain(image, "L" if target.channels == 1 else "RGB")
        if orientation > 1:
            plain = plain.transpose(Transpose[_TURNS[orientation - 2]])
        return fitted(plain, target, whole[::-1] if orientation > 4 else whole)


def _orientation(image: "Image") -> int:
    try:
        orientation = image.getexif().get(_ORIENTATION, 1)
    except Exception:  # viewers, too, show an image whose EXIF data is broken as it is stored
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _plain(image: "Image", mode: str) -> "Image":
    """8 bits a channel, on white."""
    from PIL import Image

    if image.mode[0] in "IF":
        image = _eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif image.mode == "LAB":
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)


def _eight_bits(image: "Image") -> "Image":
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    import numpy as np
    from PIL import Image

    values, full = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= full:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, but must lie within 0 to {full}")
    grey = np.rint(values.astype(np.float32) * (255 / full)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def fitted(image: "Image", target: Target, whole: tuple[int, ...]) -> bytes:
    """The middle of an image that had the size `whole` before it was reduced, pixel by pixel.

    The rounding is that of torchvision's Resize and CenterCrop, with which published weights were measured.
    """
    from PIL.Image import Resampling

    size = target.width, target.height
    if image.size != size or target.crop != 1:
        cover_x, cover_y = (math.floor(side / target.crop) for side in size)
        scaled = max(cover_x, cover_y * whole[0] // whole[1]), max(cover_y, cover_x * whole[1] // whole[0])
        left, top = (round((outer - inner) / 2) for outer, inner in zip(scaled, size))
        x0, x1 = (edge * image.width / scaled[0] for edge in (left, left + target.width))
        y0, y1 = (edge * image.height / scaled[1] for edge in (top, top + target.height))
        image = image.resize(size, Resampling[target.interpolation.upper()], (x0, y0, x1, y1))
    return image.tobytes()


def _reason(error: Exception) -> str:
    from PIL import Image

    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE
    if isinstance(error, Image.UnidentifiedImageError):
        return "it is not a PNG, JPEG, BMP, TIFF, WebP, GIF or PNM image, or its header is damaged"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _serve() -> None:
    """Answers each line of JSON, the arguments of `decode_all`, with a line that lists the faults, then the pixels."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    for line in sys.stdin.buffer:
        paths, target = json.loads(line)
        pixels, faults = decode_all(paths, Target(*target))
        sys.stdout.buffer.writelines([json.dumps(faults).encode(), b"\n", pixels])
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
