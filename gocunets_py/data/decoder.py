"""The one image decoder, for training and prediction alike.

Run as a script, it is a worker process. It imports nothing from this package, and NumPy only for pictures of more than
8 bits, so that it starts in a few hundredths of a second.
"""

import contextlib
import hashlib
import json
import math
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image

# Not all that Pillow has: its EPS reader runs a program. TGA has no signature, so it comes last.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "QOI", "PCX", "PSD", "ICO", "TGA")
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
FRAMINGS = ("pad", "stretch", "crop")
BACKGROUNDS = {"white": 255, "black": 0, "grey": 128}
DTYPES = {8: "uint8", 16: "uint16", 32: "float32"}  # by depth
MAX_PIXELS = 100_000_000
MAX_MARKED_WHOLE = 64 * 64  # pixels in colour; a larger picture is hashed twice as quickly by its `likeness`

_GREY_MODES = ("1", "L", "LA", "La", "I", "I;16", "I;16B", "I;16L", "I;16N", "F")
_TOO_LARGE = f"it is larger than the limit of {MAX_PIXELS // 10**6} megapixels"
_AS_ARRAY = "Store such pictures as arrays, in an npz file"
_SUBFILE, _BITS, _ORIENTATION, _BANDS, _PLANAR, _EXTRA, _NUMBERS = 254, 258, 274, 277, 284, 338, 339
_DESCRIPTION, _SLICES = 270, 32997
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_OVERSAMPLING = 3  # a JPEG is decoded at a reduced scale only down to this many times the size that is needed
_LUMA = (0.299, 0.587, 0.114)


class Target(NamedTuple):
    """Pictures of another depth are brought to `depth`: by their full scales, or else `unscaled`."""

    channels: int
    height: int
    width: int
    crop: float = 1.0
    interpolation: str = "bilinear"
    resize: str = "pad"
    background: str | None = None
    depth: int = 8
    unscaled: bool = False
    detail: int = 0  # the side that the network will see, if that is smaller

    @property
    def nbytes(self) -> int:
        return self.channels * self.height * self.width * self.depth // 8


class Header(NamedTuple):
    """The size is that of the picture when upright."""

    grey: bool
    height: int
    width: int
    depth: int


class Decoded(NamedTuple):
    pixels: bytes  # each readable picture's, as `(height, width, channels)`
    faults: list[str | None]  # one for each path
    headers: list[Header]  # the different ones
    marks: str  # in hexadecimal, each readable picture's `mark` of its file, then of its pixels before framing


class _Unknown(Exception):
    pass


class _BeyondPillow(ValueError):
    """A TIFF that tifffile may read."""


def mark(data: Any) -> bytes:
    """What a sample is known by."""
    return hashlib.sha256(data).digest()[:8]


def likeness(image: "Image") -> bytes:
    """What an 8-bit picture's mark is made of: its pixels, or else each one's grey and some of their colours."""
    if image.mode == "L" or image.width * image.height <= MAX_MARKED_WHOLE:
        return image.tobytes()
    some = image.resize((math.ceil(image.width / 8), math.ceil(image.height / 8)), 0)  # the nearest
    return image.convert("L").tobytes() + some.tobytes()


def decode_all(paths: Sequence[str], target: Target | None, place: Sequence[int] | None = None) -> Decoded:
    """Without a target, it reads only the headers.

    With a `place`, a file's descriptor and an offset, the pixels go there, and an unreadable picture leaves a gap.
    """
    pixels, faults, headers, marks = [], list[str | None](), set(), b""
    with warnings.catch_warnings(action="ignore"):  # Pillow's are about metadata, and a limit lower than ours
        for number, path in enumerate(paths):
            try:
                # Given a path, Pillow maps a plain TIFF into memory, and then scrambles it if it is stored sideways.
                with open(path, "rb") as file:
                    header, decoded = _read(file, target)
                    headers.add(header)
                    if decoded:
                        file.seek(0)
                        marks += mark(file.read()) + mark(decoded[1])
            except Exception as error:  # on damaged files, Pillow's readers raise a dozen kinds
                faults.append(reason(error))
                continue
            faults.append(None)
            if decoded and place:
                _write(place[0], decoded[0], place[1] + number * len(decoded[0]))
            elif decoded:
                pixels.append(decoded[0])
    return Decoded(b"".join(pixels), faults, list(headers), marks.hex())


def _write(descriptor: int, data: bytes, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def _read(file: IO[bytes], target: Target | None) -> tuple[Header, tuple[bytes, bytes] | None]:
    try:
        with opened(file) as image:
            return (header := _header(image)), target and _decode(image, file, header, target)
    except _BeyondPillow:
        return _read_tiff(file, target)


def is_picture(path: str) -> bool:
    """By its content. One that is then found to be damaged or too large still counts."""
    try:
        with warnings.catch_warnings(action="ignore"), open(path, "rb") as file, opened(file):
            return True
    except (_Unknown, PermissionError, FileNotFoundError):
        return False
    except Exception:
        return True


@contextlib.contextmanager
def opened(file: Any) -> Iterator["Image"]:
    from PIL import Image

    formats, start = FORMATS, file.peek(12)
    if start[4:8] == b"ftyp":
        import pi_heif

        pi_heif.register_heif_opener()
        formats = ("AVIF", "HEIF")  # type: ignore[assignment]
    elif start.startswith(_TIFF_STARTS):
        _add_tiff_numbers()
    try:
        image = Image.open(file, formats=formats)
    except Image.UnidentifiedImageError:
        if start.startswith(_TIFF_STARTS):
            raise _BeyondPillow("it is a TIFF that is damaged, or has unusual bands or numbers") from None
        raise _Unknown("it is no picture of a format that is read, or its header is damaged") from None
    with image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(_TOO_LARGE)
        yield image


def _add_tiff_numbers() -> None:
    """Pillow can unpack float64, which is what NumPy's users save, but does not look for it in a TIFF."""
    from PIL.TiffImagePlugin import OPEN_INFO

    for order, layout in (b"II", "F;64F"), (b"MM", "F;64BF"):
        OPEN_INFO.setdefault((order, 1, (3,), 1, (64,), ()), ("F", layout))


def _header(image: Any) -> Header:
    if image.format == "TIFF":
        _require_one_picture(image)
        if image.mode[0] == "R" and _has_deep_colour(image) and image.tag_v2.get(_PLANAR, 1) != 1:
            raise _BeyondPillow
    sideways = _is_sideways(image)
    grey, depth = image.mode in _GREY_MODES, 8
    if image.mode[0] in "IF":
        depth = 16 if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM") else 32
    elif _has_signed_bytes(image):
        depth = 32
    elif not grey and _has_deep_colour(image):
        grey, depth = image.format == "PNG" and image.tile[0].args.startswith("LA"), 16
    return Header(grey, image.size[not sideways], image.size[sideways], depth)


def _is_sideways(image: Any) -> bool:
    """Whether Pillow's size is not the upright one."""
    from PIL import Image

    if image.format == "TIFF" and _ORIENTATION in image.tag_v2:
        return False
    if image.format == "PNG":  # Pillow would decode all of it in search of a late orientation
        if not (info := image.info):
            return False
        (image := Image.Image()).info = info
    return _orientation(image) > 4


def _has_signed_bytes(image: Any) -> bool:
    """Pillow opens them as unsigned."""
    return image.format == "TIFF" and image.mode == "L" and image.tag_v2.get(_NUMBERS, (1,))[0] == 2


def _has_deep_colour(image: Any) -> bool:
    """Pillow opens such a picture as one of 8 bits."""
    match image.format:
        case "PNG":
            return bool(image.tile) and ";16" in image.tile[0].args
        case "TIFF":
            return max(image.tag_v2.get(_BITS, (1,))) > 8
        case "PPM":
            return isinstance(args := image.tile[0].args, tuple) and args[-1] > 255
        case "JPEG2000":
            image.fp.seek(0)
            sizes = image.fp.read(1 << 16).partition(b"\xff\x4f\xff\x51")[2]  # the codestream's first segment
            return len(sizes) > 38 and (sizes[38] & 0x7F) + 1 > 8
    return False


def _require_one_picture(image: Any) -> None:
    """Pillow would drop a TIFF's other pages and bands. Smaller copies of the first page are no loss."""
    tags = image.tag_v2
    bands, extra = tags.get(_BANDS, 1), tags.get(_EXTRA, ())
    if bands > len(image.getbands()) or (image.mode == "RGBA" and not extra):
        raise ValueError(f"it is a TIFF of {bands} bands. {_AS_ARRAY}")
    if image.is_animated:
        for page in range(1, image.n_frames):
            image.seek(page)
            if not image.tag_v2.get(_SUBFILE, 0) & 1:
                raise ValueError(f"it is a TIFF of {image.n_frames} pages. {_AS_ARRAY}")
        image.seek(0)
    elif (pages := _unlisted_pages(tags)) > 1:
        raise ValueError(f"it is a TIFF of {pages} pages. {_AS_ARRAY}")


def _unlisted_pages(tags: Any) -> int:
    """ImageJ and tifffile may store a stack behind one page's header, and say so in its description."""
    text = str(tags.get(_DESCRIPTION, ""))
    if found := re.match(r"ImageJ=.*?\nimages=(\d{1,9})\n", text, re.DOTALL):
        return int(found[1])
    if (found := re.match(r'{"shape": \[(\d{1,9}), ', text)) and '"truncated": true' in text:
        return int(found[1])
    return tags.get(_SLICES, 1)


def _decode(image: "Image", file: IO[bytes], header: Header, target: Target) -> tuple[bytes, bytes]:
    """Its pixels at the target's size, and those that it is known by under any framing."""
    if header.depth > 8 and target.depth > 8:
        values = _deep_grey(image) if image.mode[0] in "IFL" else _deep_colour(image, file)
        clear, is_tiff = image.info.get("transparency"), image.format == "TIFF"
        return _framed_deep(values, header.depth, target, _orientation(image), clear, is_tiff)
    needed = math.ceil(_OVERSAMPLING * (target.detail or max(target.height, target.width)) / target.crop)
    image.draft(None, (needed, needed))
    image.load()
    plain = _upright(_plain(image, target), _orientation(image))
    # The header has the size from before `draft`, but a PNG's may lack an orientation that follows the pixels.
    whole = plain.size if image.format == "PNG" else (header.width, header.height)
    framed, own = fitted(plain, target, whole), likeness(plain)
    if target.depth == 8:
        return own if framed is plain and len(own) == target.nbytes else framed.tobytes(), own
    import numpy as np

    return _at_depth(np.asarray(framed), 8, target), own


def upright(image: "Image") -> "Image":
    image.load()
    return _upright(image, _orientation(image))


def _orientation(image: "Image") -> int:
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:  # sooner than asking
        return 1
    try:
        orientation = image.getexif().get(_ORIENTATION, 1)
    except Exception:  # viewers, too, show an image whose EXIF data is broken as it is stored
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _upright(image: "Image", orientation: int) -> "Image":
    from PIL.Image import Transpose

    return image.transpose(Transpose[_TURNS[orientation - 2]]) if orientation > 1 else image


# ---- 8 bits


def _plain(image: "Image", target: Target) -> "Image":
    """8 bits a channel, and opaque."""
    from PIL import Image

    mode, is_tiff = "L" if target.channels == 1 else "RGB", image.format == "TIFF"
    if image.mode[0] in "IF":
        image = _eight_bits(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if (alpha := image.getchannel("A")).getextrema()[0] != 255:
            shade = _background(image, alpha, target, is_tiff)
            image = Image.alpha_composite(Image.new("RGBA", image.size, (shade, shade, shade, 255)), image)
    elif image.mode == "LAB":
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)


def _background(image: "Image", alpha: "Image", target: Target, is_tiff: bool) -> int:
    """The shade for a transparent ground: white, else black, else grey, so that it hides little of what is drawn."""
    # Writers of TIFFs call any fourth band alpha. A true one is mostly clear or opaque.
    if is_tiff and 2 * sum(alpha.histogram()[1:255]) > alpha.width * alpha.height:
        raise ValueError(f"it is a TIFF whose last band holds measurements, not transparency. {_AS_ARRAY}")
    if target.background:
        return BACKGROUNDS[target.background]
    shades = image.convert("L").histogram(alpha)
    light, dark = (10 * sum(end) > sum(shades) for end in (shades[-32:], shades[:32]))
    return BACKGROUNDS["white" if not light else "grey" if dark else "black"]


def _eight_bits(image: "Image") -> "Image":
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    import numpy as np
    from PIL import Image

    values, full = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= full:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, but 8 bits need 0 to {full}")
    grey = np.rint(values.astype(np.float32) * (255 / full)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


# ---- More bits


def _read_tiff(file: IO[bytes], target: Target | None) -> tuple[Header, tuple[bytes, bytes] | None]:
    """Of the kinds that Pillow lacks: colour as floats or in planes, and floats of 16 bits."""
    import logging

    import numpy as np
    import tifffile
    from PIL import Image

    file.seek(0)
    logging.getLogger("tifffile").disabled = True  # what it cannot read, it also raises
    with tifffile.TiffFile(file) as tiff:
        if not tiff.pages or (page := tiff.pages.first).dtype is None or page.dtype.kind not in "uif":
            raise ValueError(f"it is a TIFF that is damaged, or has an unknown type of number. {_AS_ARRAY}")
        size, bands = (page.imagelength, page.imagewidth), page.samplesperpixel
        depth = 16 if (page.dtype, page.bitspersample) == (np.uint16, 16) else 32
        if math.prod(size) > MAX_PIXELS:
            raise ValueError(_TOO_LARGE)
        has_alpha = depth == 16 and page.extrasamples == (tifffile.EXTRASAMPLE.UNASSALPHA,)
        if (page.photometric, bands - has_alpha) not in ((1, 1), (2, 3)):  # grey from black, and RGB
            raise ValueError(f"it is a TIFF of {bands} bands that are not grey or RGB. {_AS_ARRAY}")
        if (pages := sum(x.size for x in tiff.series if not x.keyframe.is_reduced) // (math.prod(size) * bands)) > 1:
            raise ValueError(f"it is a TIFF of {pages} pages. {_AS_ARRAY}")
        orientation = int(page.tags.valueof(_ORIENTATION, 1))
        header = Header(bands < 3, size[orientation > 4], size[orientation <= 4], depth)
        if not target:
            return header, None
        values = np.moveaxis(page.asarray(), page.axes.find("S"), -1).reshape(*size, bands).astype(np.float32)
    if target.depth > 8:
        return header, _framed_deep(values, depth, target, orientation, None, True)
    planes = [_eight_bits(Image.fromarray(x / (65535 if depth == 16 else 1))) for x in np.moveaxis(values, 2, 0)]
    image = _upright(Image.merge(("L", "LA", "RGB", "RGBA")[bands - 1], planes), orientation)
    return header, _decode(image, file, header, target)


def _framed_deep(
    values: "np.ndarray", depth: int, target: Target, orientation: int, clear: Any, is_tiff: bool
) -> tuple[bytes, bytes]:
    """`clear` is the value that stands for transparency, if one does."""
    import numpy as np
    from PIL import Image

    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or an infinity")
    alpha = values[..., -1:] / 65535 if values.shape[2] in (2, 4) else None
    values = values if alpha is None else values[..., :-1]
    if clear is not None:
        alpha = (values != clear).any(2, keepdims=True)
    if alpha is not None and alpha.min() < 1:
        seen, mask = (Image.fromarray(np.rint(x.mean(2)).astype(np.uint8)) for x in (values / 257, alpha * 255))
        values = values * alpha + 257 * _background(seen, mask, target, is_tiff) * (1.0 - alpha)
    if values.shape[2] > target.channels:
        values = (values @ np.array(_LUMA, np.float32))[..., None]
    framed = fitted_planes(np.moveaxis(values, 2, 0), target, DTYPES[depth], orientation)
    framed = np.broadcast_to(framed, (target.height, target.width, target.channels))
    return _at_depth(framed, depth, target), values.tobytes()


def _deep_grey(image: Any) -> "np.ndarray":
    import numpy as np

    tags = getattr(image, "tag_v2", None)
    if tags and (tile := image.tile[0]).codec_name == "libtiff" and tile.args[0].endswith(("BF", "BS")):
        # Pillow would swap the bytes that libtiff has already swapped.
        image.tile = [tile._replace(args=(tile.args[0].replace("B", "N"), *tile.args[1:]))]
    values = np.asarray(image)
    if tags and image.mode == "I" and tags.get(_NUMBERS, (1,))[0] == 1:  # Pillow's 32 bits are always signed
        values = values.view(np.uint32)
    elif _has_signed_bytes(image):
        values = values.view(np.int8)
    return values.astype(np.float32)[..., None]


def _deep_colour(image: Any, file: IO[bytes]) -> "np.ndarray":
    """Pillow keeps each number's high byte. Told that the bytes lie in the other order, it keeps the low one."""
    import numpy as np

    first = image.tile[0]
    layout = first.args if isinstance(first.args, str) else first.args[0]
    if layout == "LA;16B":
        image.tile = [first._replace(args="RGBA")]
        return np.asarray(image).view(">u2").astype(np.float32)
    if first.codec_name == "ppm":
        file.seek(first.offset)
        stored = np.frombuffer(file.read(6 * image.width * image.height), ">u2")
        return stored.reshape(image.height, image.width, 3) * np.float32(65535 / first.args[-1])
    if layout[:-1] not in ("RGB;16", "RGBA;16"):
        raise ValueError(f"Pillow reads only 8 of the bits of this kind of colour {image.format}. {_AS_ARRAY}")
    swapped = layout[:-1] + ("L" if layout[-1] == "B" or (layout[-1], sys.byteorder) == ("N", "big") else "B")
    high = np.asarray(image).astype(np.float32)
    file.seek(0)
    with opened(file) as again:
        again.tile = [  # type: ignore[attr-defined]
            tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:]))
            for tile in again.tile  # type: ignore[attr-defined]
        ]
        return high * 256 + np.asarray(again)


def _at_depth(values: "np.ndarray", depth: int, target: Target) -> bytes:
    result = values.astype(DTYPES[target.depth])
    if depth < target.depth and not target.unscaled:
        result = result * 257 if target.depth == 16 else result / (2**depth - 1)
    return result.tobytes()


# ---- Framing


def fitted(image: "Image", target: Target, whole: tuple[int, ...]) -> "Image":
    """At the target's size. The image had the size `whole` before it was reduced.

    A crop's rounding is that of torchvision's Resize and CenterCrop, with which published weights were measured.
    """
    from PIL import Image

    size, method = (target.width, target.height), Image.Resampling[target.interpolation.upper()]
    if image.size == size and target.crop == 1:
        return image
    if target.resize == "crop":
        cover_x, cover_y = (math.floor(side / target.crop) for side in size)
        scaled = max(cover_x, cover_y * whole[0] // whole[1]), max(cover_y, cover_x * whole[1] // whole[0])
        left, top = (round((outer - inner) / 2) for outer, inner in zip(scaled, size))
        x0, x1 = (edge * image.width / scaled[0] for edge in (left, left + target.width))
        y0, y1 = (edge * image.height / scaled[1] for edge in (top, top + target.height))
        return image.resize(size, method, (x0, y0, x1, y1))
    (x0, x1), (y0, y1) = ((side * (1 - target.crop) / 2, side * (1 + target.crop) / 2) for side in image.size)
    scale = min(size[0] / whole[0], size[1] / whole[1])
    inner = size if target.resize == "stretch" else (max(1, round(whole[0] * scale)), max(1, round(whole[1] * scale)))
    image = image.resize(inner, method, (x0, y0, x1, y1))
    if inner == size:
        return image
    padded = Image.new(image.mode, size)
    padded.paste(image, ((size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2))
    return padded


def fitted_planes(planes: "np.ndarray", target: Target, dtype: Any, orientation: int = 1) -> "np.ndarray":
    """From `(channels, height, width)` of any type to the target's `(height, width, channels)` of `dtype`."""
    import numpy as np
    from PIL import Image

    stored = np.uint8 if planes.dtype == np.uint8 else np.float32
    images = [_upright(Image.fromarray(np.ascontiguousarray(plane, stored)), orientation) for plane in planes]
    values = np.stack([np.asarray(fitted(image, target, image.size)) for image in images], -1)
    if np.dtype(dtype).kind == "u" and values.dtype != dtype:
        values = np.rint(values).clip(0, np.iinfo(dtype).max)
    return values.astype(dtype, copy=False)


def reason(error: Exception) -> str:
    from PIL import Image

    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE
    return getattr(error, "strerror", None) or str(error).strip() or type(error).__name__


def _serve() -> None:
    """Answers each line of JSON, the arguments of `decode_all`, with a line of its findings, then the pixels."""
    for number in (signal.SIGINT, signal.SIGHUP):  # the parent ends it
        signal.signal(number, signal.SIG_IGN)
    for line in sys.stdin.buffer:
        paths, target, place = json.loads(line)
        try:
            (pixels, *findings), failure = decode_all(paths, target and Target(*target), place), None
        except OSError as error:  # of the place
            (pixels, *findings), failure = Decoded(b"", [], [], ""), error.errno
        sys.stdout.buffer.writelines([json.dumps([*findings, failure]).encode(), b"\n", pixels])
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
