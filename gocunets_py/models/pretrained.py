"""Other people's weights, from a file or the Hugging Face hub, and the preprocessing that they expect."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ..errors import ConfigError, DataError
from ..support.extras import require

WEIGHTS, SETTINGS = "model.safetensors", "config.json"  # timm's names
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "crop": 0.875, "interpolation": "bilinear"}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDINGS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz", ".onnx")


def locate(weights: str | os.PathLike[str]) -> Path:
    """The file of weights. One from the hub is downloaded once, into the client's cache."""
    if not isinstance(weights, str | os.PathLike):
        raise ConfigError(f"weights must be a safetensors file or a name on the hub, not a {type(weights).__name__}.")
    path = Path(weights)
    if path.is_dir():
        return path / WEIGHTS
    if isinstance(weights, str) and not path.exists() and _is_hub_name(weights):
        return _download(weights)
    return path


def _is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not name.endswith(_FILE_ENDINGS)


def _download(name: str) -> Path:
    hub = require("huggingface_hub", "hub", f"Downloading {name!r}")
    try:
        hub.hf_hub_download(name, SETTINGS)
        return Path(hub.hf_hub_download(name, WEIGHTS))
    except Exception as error:  # the client, and the HTTP library under it, share no base of their own
        raise DataError(f"There is no file {name!r}, and the hub did not give weights of that name: {error}") from error


def settings(weights: Path) -> dict[str, Any]:
    """The options of a `Preprocess`: those of timm's config.json beside the weights, else ImageNet's usual ones."""
    if not (path := weights.with_name(SETTINGS)).is_file():
        return dict(IMAGENET)
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DataError(f"Cannot read '{path}': it is not JSON ({error}).") from None
    given = record.get("pretrained_cfg") if isinstance(record, dict) else None
    names = {"mean": "mean", "std": "std", "crop_pct": "crop", "interpolation": "interpolation"}
    given = given if isinstance(given, dict) else {}
    return IMAGENET | {ours: given[theirs] for theirs, ours in names.items() if theirs in given}
