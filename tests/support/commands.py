"""Running `gocunets` in a test's own folder, and small files for it."""

import csv
import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from gocunets_py.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out.splitlines()[-1])

    @property
    def rows(self):
        assert self.status == 0, self.err
        return list(csv.reader(io.StringIO(self.out)))


@pytest.fixture
def gocunets(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return Path(path)


def write_noise(folder, numbers, classes="ab", side=8):
    """Pictures that tell nothing of their class. Each number gives the same picture wherever it is written."""
    for number in numbers:
        pixels = np.random.default_rng(number).integers(0, 256, (side, side), np.uint8)
        save(Path(folder, classes[number % len(classes)], f"{number:04}.png"), pixels)
