"""Show where in each picture a saved model finds the evidence for its answer (Grad-CAM)."""

import argparse
import dataclasses
import io
from pathlib import Path

import numpy as np

from ..data.image_files import channels_first, read_images
from ..data.preprocess import Preprocess
from ..data.targets import labels_of
from ..errors import ConfigError
from ..network import tiles
from ..network.network import Network
from . import model_options, options, picture_outputs

HEAT = np.array([(0, 0, 130), (0, 170, 255), (255, 230, 0), (255, 30, 0)])  # from no evidence to the most
OPACITY = 0.5


def configure(parser: argparse.ArgumentParser) -> None:
    model_options.add_saved(parser)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="images, folders of them, or tables of their names")
    add("--out", type=Path, required=True, metavar="FOLDER", help="for <stem>.png: each picture under its heat map")
    add("--class", dest="of", metavar="NAME", help="the class to explain (default: each picture's likeliest)")
    add("--layer", metavar="NAME", help="whose channels are weighed (default: the last with more than one cell)")
    add("--images", metavar="FOLDER", help="the pictures of a table, where they are not found")
    add("--overwrite", action="store_true", help="replace files that are already there")
    options.add_device(parser)


def run(args: argparse.Namespace) -> None:
    with options.open_handler(args) as h:
        net = model_options.load(args, h)
        if net._graph.several_inputs or net._graph.several_outputs:
            raise ConfigError(f"{net!r} has a list of inputs or outputs. Use net.explain.")
        of, shape = _asked(net, args.of), net._graph.inputs[0].shape
        if channels_first(shape) != shape:
            raise ConfigError(f"explain needs a model that takes (channels, height, width), not {shape}.")
        rules = net._meaning.inputs[0].reading or Preprocess()

        def draw(path: str, size: tuple[int, int]) -> tuple[bytes, list[str]]:
            x = read_images([path], shape, rules, skip=False).x
            heat = _unframed(net.explain(x, of, layer=args.layer)[0], size, rules)
            return _overlaid(path, heat, rules), [args.of or _answer(net, x)]

        picture_outputs.write_each(args, args.out, ["label", "heat_map"], draw)


def _asked(net: Network, name: str | None) -> int | str | None:
    """A class's name comes before an output's number."""
    if name is not None and net.classes and (label := labels_of([name], net.classes)[0]) >= 0:
        return net.classes[label]
    return int(name) if name and name.isdecimal() else name


def _answer(net: Network, x: np.ndarray) -> str:
    if (
        net.task in ("regress", "segment")
        or (chances := net.predict(x, output="probabilities")).size > chances.shape[1]
    ):
        return ""
    is_binary = chances.size == 1 and net.task != "multilabel"
    label = int(chances.item() > 0.5 if is_binary else chances.argmax())
    return net.classes[label] if net.classes and label < len(net.classes) else str(label)


def _unframed(heat: np.ndarray, size: tuple[int, int], rules: Preprocess) -> np.ndarray:
    """At the picture's own size, without the bars. What a crop hid from the network has no heat."""
    from PIL import Image

    height, width = tiles.scaled_size(size, heat.shape, rules, whole=True)
    top, left = int((heat.shape[0] - height) / 2), int((heat.shape[1] - width) / 2)
    covered = Image.fromarray(heat).crop((left, top, left + width, top + height))
    return np.asarray(covered.resize(size[::-1], Image.Resampling.BILINEAR))


def _overlaid(path: str, heat: np.ndarray, rules: Preprocess) -> bytes:
    from PIL import Image

    plain = dataclasses.replace(rules, size=heat.shape, resize="stretch", crop=1.0, mean=None, std=None, pixels=None)
    pixels = np.moveaxis(read_images([path], (3, *heat.shape), plain, skip=False).x[0], 0, -1)
    if pixels.dtype != np.uint8:  # instruments use any part of their range
        pixels = ((pixels - pixels.min()) * (255 / (float(np.ptp(pixels)) or 1))).astype(np.uint8)
    ramp = np.stack([np.interp(np.linspace(0, len(HEAT) - 1, 256), range(len(HEAT)), part) for part in HEAT.T], 1)
    colours = ramp.astype(np.uint8)[(heat.clip(0, 1) * 255).astype(np.uint8)]
    Image.blend(Image.fromarray(pixels), Image.fromarray(colours), OPACITY).save(png := io.BytesIO(), "PNG")
    return png.getvalue()
