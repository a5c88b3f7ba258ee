"""Other people's weights, from a file or the Hugging Face hub, and what timm's config.json says of them."""

import dataclasses
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from ..data.preprocess import Preprocess
from ..errors import ConfigError, DataError, ShapeError
from ..network.meaning import InputMeaning
from ..network.network import Network
from ..support import tensor_file
from ..support.extras import require
from .architectures import ARCHITECTURES, KNOWN, Architecture, architecture_named

Source = str | os.PathLike[str]
WEIGHTS, SETTINGS = "model.safetensors", "config.json"  # timm's names
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "crop": 0.875, "interpolation": "bilinear"}
IMAGENET_SHAPE = (3, 224, 224)
_HUB_NAME = re.compile(r"(?:hf[-_]hub:)?(?:(\w[\w.-]*)/)?(\w[\w.-]*)(?:@([\w.-]+))?")
_FILE_ENDINGS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz", ".onnx")


class Weights:
    """A safetensors file, its folder, or `[owner/]name[@revision]` on the hub, where the owner is timm by default.

    Only config.json is read at first, so that what cannot be used is refused before the large file is downloaded.
    """

    def __init__(self, source: Source) -> None:
        if not isinstance(source, str | os.PathLike):
            raise ConfigError(
                f"weights must be a safetensors file or a name on the hub, not a {type(source).__name__}."
            )
        self._source, self._repository, path = os.fspath(source), "", Path(source)
        named = isinstance(source, str) and not path.exists() and not source.endswith(_FILE_ENDINGS)
        if named and (match := _HUB_NAME.fullmatch(self._source)):
            self._repository = _repository(match[1] or "timm", match[2])
            self._path = self._download(SETTINGS, match[3]).with_name(WEIGHTS)
        elif path.exists():
            self._path = path / WEIGHTS if path.is_dir() else path
        else:
            raise DataError(f"Cannot read '{path}': No such file or directory.")
        self._config = _read_config(self._path.with_name(SETTINGS))
        given = self._config.get("pretrained_cfg", self._config)  # timm before 0.9 did not nest it
        self._trained = given if isinstance(given, dict) else {}

    def _download(self, file: str, revision: str | None) -> Path:
        """Once, into the client's cache. The folder that it lies in is named after the commit."""
        hub = require("huggingface_hub", "hub", f"Downloading {self._source!r}")
        try:
            return Path(hub.hf_hub_download(self._repository, file, revision=revision))
        except Exception as error:  # the client, and the HTTP library under it, share no base of their own
            raise DataError(
                f"There is no file {self._source!r}, and the hub did not give weights of that name: {error}"
            ) from error

    @property
    def names_architecture(self) -> bool:
        return "architecture" in self._config

    def architecture(self) -> Architecture:
        config = self._config
        if not self.names_architecture:
            raise ConfigError(
                f"{self._source!r} has no {SETTINGS} of timm's that names its architecture. For weights with timm's "
                f"keys, name it in gn.models.backbone(architecture, shape, classes, weights=...). {KNOWN}"
            )
        architecture = architecture_named(config["architecture"])
        arguments = config.get("model_args")
        changes = [key for key in arguments if not key.startswith("drop")] if isinstance(arguments, dict) else []
        changes += ["global_pool"] * (config.get("global_pool", "avg") != "avg")
        if changes := [key for key in changes if key not in ("num_classes", "in_chans")]:
            raise ConfigError(f"{self._source!r} changes its architecture by {', '.join(changes):.200}. {KNOWN}")
        return architecture

    def input_shape(self) -> tuple[int, ...]:
        shape = self._trained.get("input_size", IMAGENET_SHAPE)
        if not (isinstance(shape, list | tuple) and len(shape) == 3 and all(type(n) is int for n in shape)):
            raise DataError(f"The input_size of {self._source!r} must be three whole numbers, not {shape!r:.80}.")
        return tuple(shape)

    def labels(self) -> list[str] | None:
        names = self._config.get("label_names")
        return names if isinstance(names, list) else None

    def settings(self) -> dict[str, Any]:
        """The options of a `Preprocess`. Those that config.json lacks are ImageNet's usual ones."""
        names = {"mean": "mean", "std": "std", "crop_pct": "crop", "interpolation": "interpolation"}
        given = {ours: self._trained[theirs] for theirs, ours in names.items() if theirs in self._trained}
        return IMAGENET | given | {"resize": "stretch" if self._trained.get("crop_mode") == "squash" else "crop"}

    def read(self) -> dict[str, np.ndarray]:
        if self._repository:
            self._download(WEIGHTS, self._path.parent.name)
        return tensor_file.read_foreign(self._path)

    def revision(self) -> str:
        if self._repository:
            return f"{self._repository}@{self._path.parent.name}"
        with self._path.open("rb") as file:
            return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"

    def fill(self, net: Network, state: dict[str, np.ndarray], stem: str, fresh: str | None, **options: Any) -> None:
        """Gives `net` the weights in `state`, but for layers within `fresh`, and their preprocessing with `options`."""
        shape = net._graph.inputs[0].shape
        first = state.get(f"{stem}.weight")
        if first is not None and first.ndim == 4 and first.shape[1] != shape[0]:
            if shape[0] != 1:
                raise ShapeError(f"The weights take {first.shape[1]} channel(s), or one, but the input is {shape}.")
            state = state | {f"{stem}.weight": first.astype(np.float32).sum(1, keepdims=True)}
        if fresh:
            state = state | {key: x for key, x in net.state_dict().items() if key.startswith(f"{fresh}.")}
        net.load_state_dict(state)
        rules = Preprocess(shape[1:], **self.settings() | options)
        if shape[0] == 1 and rules.mean and rules.std:
            rules = dataclasses.replace(rules, mean=(float(np.mean(rules.mean)),), std=(float(np.mean(rules.std)),))
        net._meaning = net._meaning.with_first(InputMeaning(rules, "pixels"))
        net.pretrained = self.revision()


def _repository(owner: str, name: str) -> str:
    """timm's own are named `architecture.tag`, so one that will not do needs no download to tell."""
    if owner != "timm":
        return f"{owner}/{name}"
    stem, _, tag = name.partition(".")
    if stem not in ARCHITECTURES:
        raise ConfigError(f"There is no file {name!r}, and no architecture {stem!r}. {KNOWN}")
    return f"timm/{stem}.{tag or ARCHITECTURES[stem].tag}"


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DataError(f"Cannot read '{path}': it is not JSON ({error}).") from None
    return record if isinstance(record, dict) else {}
