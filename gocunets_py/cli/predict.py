"""Run a saved model on files, and write CSV to standard output, or masks to a folder."""

import argparse
import csv
import itertools
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..data.inputs import read_inputs
from ..data.mask_files import as_png
from ..data.preprocess import Preprocess
from ..errors import ConfigError
from ..network import outputs, tiles
from ..network.network import Network
from . import data_options, model_options, options, picture_outputs
from .output import cell, note


def configure(parser: argparse.ArgumentParser) -> None:
    model_options.add_saved(parser)
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="images, folders of them, or CSV, npy, npz or IDX files"
    )
    parser.add_argument(
        "--output",
        choices=["labels", "probabilities", "raw"],
        help="labels gives the likeliest class and its probability (the default for a classifier), or for several "
        "labels those that apply; "
        "the others give a column for each output",
    )
    add = parser.add_argument
    add("--masks", type=Path, metavar="FOLDER", help="write each picture's mask there, as <stem>.png at its own size")
    add("--whole", action="store_true", help="for --masks: scale each picture to the model's input, and use no tiles")
    add("--overwrite", action="store_true", help="for --masks: replace files that are already there")
    parser.add_argument("--batch-size", type=options.count, metavar="N", help="default: by the model's size")
    data_options.add_reading(parser)
    options.add_device(parser)


def run(args: argparse.Namespace) -> None:
    with options.open_handler(args) as h:
        net = model_options.load(args, h)
        if args.masks:
            return _write_masks(args, net)
        if args.whole or args.overwrite:
            raise ConfigError("--whole and --overwrite need --masks FOLDER.")
        output = _choose_output(net, args.output)
        paths: list[str] = []
        results = []
        shape, preprocess = data_options.samples(args, net)
        assert shape
        for x, names in read_inputs(args.inputs, shape, preprocess, label=args.label, images=args.images, skip=True):
            paths += names
            results.append(y := net.predict(x, batch_size=args.batch_size))
            by_sample = net._graph.inputs[0]._batched or net._graph.takes_one_sample
            if y.shape[:1] != (len(x),) or (len(x) > 1 and not by_sample):
                raise ConfigError(
                    f"The model gives {y.shape} for {len(x)} sample(s), and its first axis is not one result a sample, "
                    "which a table needs. Use net.predict."
                )
    header, rows = _table(net, np.concatenate(results), output)
    known = net._meaning.inputs[0].rules.targets or ()
    if net.task == "regress" and not args.output and len(known) == len(header):
        header = list(map(cell, known))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", *header])
    writer.writerows([cell(path), *row] for path, row in zip(paths, rows))


def _write_masks(args: argparse.Namespace, net: Network) -> None:
    graph = net._graph
    if len(graph.inputs) > 1 or graph.several_outputs or len(graph.outputs[0].shape) != 3 or net.task == "regress":
        raise ConfigError(f"--masks needs a model that gives a class for each pixel, which {net!r} does not.")
    rules, tile = data_options.samples(args, net)[1] or Preprocess(), tiles.tile_size(net)
    # Whatever the loss was, training on masks taught it one class a pixel.
    if net.task == "multilabel" and graph.outputs[0].shape[net._outputs()[0].axis - 1] > 1 and not rules.mask_values:
        raise ConfigError("--masks holds one class a pixel, but the model gives several. Use --output raw.")
    if args.output:
        raise ConfigError("--masks writes pictures, so it takes no --output.")
    tiled: list[bool] = []

    def draw(path: str, size: tuple[int, int]) -> tuple[bytes, list[str]]:
        scaled = tiles.scaled_size(size, tile, rules, whole=args.whole)
        labels, count = tiles.segment(net, path, size, scaled, rules, args.batch_size)
        tiled.append(any(own > side for own, side in zip(scaled, tile)))
        return as_png(labels, count, net.classes, rules), []

    picture_outputs.write_each(args, args.masks, ["mask"], draw)
    if (count := sum(tiled)) and not args.whole:
        note(f"{count:,} picture(s) went in tiles, at the training pictures' scale. --whole scales each to fit.")


def _choose_output(net: Network, asked: str | None) -> str:
    if net._graph.several_inputs or net._graph.several_outputs:
        raise ConfigError(f"{net!r} has a list of inputs or outputs, which one table cannot hold. Use net.predict.")
    shape, task = net._graph.outputs[0].shape, net.task
    per_sample = math.prod(shape) == math.prod(shape[net._outputs()[0].axis - 1 :][:1])
    classifies = task != "regress" and bool(task or net.classes or math.prod(shape) > 1)
    output = asked or ("labels" if per_sample and classifies else "raw")
    if output != "raw" and not per_sample:
        raise ConfigError(f"--output {output} needs one class a sample, but the model gives {shape}. Use --output raw.")
    if task == "segment" and not asked:
        note("These are the raw outputs for each pixel. --masks FOLDER writes masks as pictures.")
    if output == "labels" and not asked and not net.classes and not task:
        note("The model names no classes, so labels are indices. If it is not a classifier, pass --output raw.")
    return output


def _table(net: Network, y: np.ndarray, output: str) -> tuple[list[str], Iterable[Iterable[Any]]]:
    if output == "raw":
        y = y.reshape(len(y), -1)
        return [f"output{column}" for column in range(y.shape[1])], y
    meaning, several = (net._outputs()[0], net.task), net.task == "multilabel"
    chances = outputs.probabilities(y, *meaning).reshape(len(y), -1)
    if chances.shape[1] == 1 and not several:
        chances = np.hstack([1 - chances, chances])
    names = net.classes or []
    if len(names) > chances.shape[1] or (0 < len(names) < chances.shape[1] and not net.task):
        raise ConfigError(f"The model names {len(names)} classes, but gives {chances.shape[1]}. Use --output raw.")
    names = [*names, *map(str, range(len(names), chances.shape[1]))]
    if output == "probabilities":
        return list(map(cell, names)), ([f"{chance:.6f}" for chance in row] for row in chances)
    labels = outputs.labels(y, *meaning).reshape(len(y), -1)
    if several:
        return ["labels"], ([cell(";".join(itertools.compress(names, row)))] for row in labels)
    return ["label", "probability"], ([cell(names[i]), f"{row[i]:.6f}"] for (i,), row in zip(labels, chances))
