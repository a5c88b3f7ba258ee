"""From an ONNX file to plain data: steps, arrays and shapes."""

import importlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ConfigError, DataError
from ..network.graph import MAX_CALLS
from ..support.extras import require
from ..tensor.dtypes import FLOAT32, DType
from .operators.arithmetic import DTYPES
from .steps import Step

OLDEST_OPSET, NEWEST_OPSET = 7, 29
MAX_FILE_BYTES = 2**31  # protobuf's own limit
MAX_NODES = 10 * MAX_CALLS  # many are constants, which fold away
_OWN_DOMAINS = ("", "ai.onnx")
_LISTS: dict[str, Any] = {
    "value_float": FLOAT32,
    "value_floats": FLOAT32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@dataclass(frozen=True)
class Port:
    """An input. A dimension is a number, or the name of a free one; no dimensions at all is an unknown rank."""

    name: str
    dimensions: tuple[int | str, ...] | None
    dtype: DType


@dataclass(frozen=True)
class Model:
    opset: int
    inputs: list[Port]
    outputs: list[str]
    constants: dict[str, np.ndarray]
    steps: list[Step]  # only those that the outputs need
    metadata: dict[str, str]
    producer: str
    literals: frozenset[str]  # the constants that nodes give, as opposed to stored weights


def package() -> Any:
    return require("onnx", "onnx", "Reading and writing ONNX")


def read(source: Any) -> Model:
    onnx, folder = package(), None
    if isinstance(source, str | os.PathLike):
        folder, source = Path(source).absolute().parent, _parsed(Path(source))
    elif not isinstance(source, onnx.ModelProto):
        raise ConfigError(f"gn.onnx.load needs a path or an onnx.ModelProto, not a {type(source).__name__}.")
    opset = next((entry.version for entry in source.opset_import if entry.domain in _OWN_DOMAINS), None)
    if not source.graph.output or not source.opset_import:
        raise DataError("it has no outputs or no opset, so it is truncated or not an ONNX model.")
    if opset is not None and not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise DataError(
            f"it has opset {opset}, but opsets {OLDEST_OPSET} to {NEWEST_OPSET} are supported. "
            "onnx.version_converter may convert it."
        )
    graph = source.graph
    if len(graph.node) > MAX_NODES:
        raise DataError(f"it has {len(graph.node):,} nodes, but the limit is {MAX_NODES:,}.")
    stored = {tensor.name: tensor for tensor in graph.initializer}
    outputs = [output.name for output in graph.output]
    needed, steps, constants = set(outputs), [], {}
    for node in reversed(graph.node):
        if needed.isdisjoint(node.output):
            continue
        if (array := _constant(node, folder)) is not None:
            constants[node.output[0]] = array
        else:
            steps.append(_step(node, needed, opset, stored))
            needed.update(filter(None, steps[-1].inputs))
    literals = frozenset(constants)
    constants |= {name: _array(tensor, folder) for name, tensor in stored.items() if name in needed}
    inputs = [_port(value) for value in graph.input if value.name not in stored]
    metadata = {entry.key: entry.value for entry in source.metadata_props}
    return Model(
        opset or NEWEST_OPSET, inputs, outputs, constants, steps[::-1], metadata, source.producer_name, literals
    )


def _parsed(path: Path) -> Any:
    try:
        if (size := path.stat().st_size) >= MAX_FILE_BYTES:
            raise DataError(f"it has {size:,} bytes, but an ONNX file's limit is 2 GiB.")
        return package().ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise DataError(f"{error.strerror or error}.") from error
    except importlib.import_module("google.protobuf.message").DecodeError as error:
        raise DataError(f"it is truncated, or not an ONNX file ({error}).") from None


def _text(name: str | bytes) -> str:
    """Protobuf gives bytes where a string is not UTF-8."""
    if isinstance(name, bytes):
        raise DataError(f"it is corrupt: the name {name!r:.60} is not text.")
    return name


def _constant(node: Any, folder: Path | None) -> np.ndarray | None:
    if node.op_type != "Constant" or node.domain not in _OWN_DOMAINS or len(node.attribute) != 1:
        return None
    (attribute,) = node.attribute
    if attribute.name == "value":
        return _array(attribute.t, folder, node.output[0])
    given = _attribute(attribute)
    return np.array(given, _LISTS[attribute.name]) if attribute.name in _LISTS and not isinstance(given, str) else None


def _attribute(attribute: Any) -> Any:
    kind = attribute.AttributeType.Name(attribute.type)
    if kind.startswith("STRING"):
        texts = [text.decode(errors="replace") for text in (attribute.strings or [attribute.s])]
        return tuple(texts) if kind == "STRINGS" else texts[0]
    found = {"INT": attribute.i, "FLOAT": attribute.f, "INTS": tuple(attribute.ints), "FLOATS": tuple(attribute.floats)}
    return found.get(kind, f"<{kind.lower()}>")


def _step(node: Any, needed: set[str], opset: int | None, stored: dict[str, Any]) -> Step:
    op = _text(node.op_type) if node.domain in _OWN_DOMAINS else f"{node.domain}.{node.op_type}"
    inputs, outputs = list(map(_text, node.input)), [_text(name) if name in needed else "" for name in node.output]
    attributes = {_text(attribute.name): attribute for attribute in node.attribute}
    if op == "ConstantOfShape" and "value" in attributes:  # an array, so it travels as an input
        inputs.append(f"{outputs[0]}:value")
        stored[inputs[-1]] = attributes.pop("value").t
    if op == "If" and (squeezed := _squeezed(attributes)):
        op, attributes = "If squeeze", {}
        inputs += [squeezed[0], f"{outputs[0]}:axes"]
        stored[inputs[-1]] = package().numpy_helper.from_array(squeezed[1])
    while inputs and not inputs[-1]:
        inputs.pop()
    while op not in ("Split", "BatchNormalization") and not outputs[-1]:  # there, their number has a meaning
        outputs.pop()
    return Step.model_construct(
        op="Upsample" if (op, opset) == ("Resize", 10) else op,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        attributes={name: _attribute(attribute) for name, attribute in attributes.items()},
        name=_text(node.name),
    )


def _squeezed(branches: dict[str, Any]) -> tuple[str, np.ndarray] | None:
    """The tensor and the axes, if one branch only squeezes it and the other leaves it alone."""
    if set(branches) != {"then_branch", "else_branch"}:
        return None
    then, otherwise = (list(branches[name].g.node) for name in ("then_branch", "else_branch"))
    kinds = [node.op_type for node in then + otherwise]
    if kinds not in (["Squeeze", "Identity"], ["Constant", "Squeeze", "Identity"]) or len(otherwise) != 1:
        return None
    if not then[0].attribute or not then[-1].input or then[-1].input[:1] != otherwise[0].input[:]:
        return None
    axes = _constant(then[0], None) if len(then) == 2 else np.array(then[0].attribute[0].ints, np.int64)
    return None if axes is None else (_text(then[-1].input[0]), axes)


def _dtype(number: int, what: str) -> DType:
    if number not in DTYPES:
        names = {value: name for name, value in package().TensorProto.DataType.items()}
        raise DataError(f"{what} has the type {names.get(number, number)}, which is not supported.")
    return DTYPES[number]


def _port(value: Any) -> Port:
    if not value.type.HasField("tensor_type"):
        raise DataError(f"its input {value.name!r} is not a tensor.")
    kind = value.type.tensor_type
    dimensions = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else f"{d.dim_param}".strip("?") or f"?{axis}"
        for axis, d in enumerate(kind.shape.dim)
    )
    dtype = _dtype(kind.elem_type, f"its input {value.name!r}")
    return Port(_text(value.name), dimensions if kind.HasField("shape") else None, dtype)


def _array(tensor: Any, folder: Path | None, name: str = "") -> np.ndarray:
    onnx, what = package(), f"its tensor {name or tensor.name!r}"
    dtype = _dtype(tensor.data_type, what)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("an extent is negative")
        if tensor.data_location == tensor.EXTERNAL:
            stored = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            data = _external(tensor, folder, math.prod(tensor.dims) * stored.itemsize, what)
            array = np.frombuffer(data, stored).reshape(tensor.dims)
        else:
            array = onnx.numpy_helper.to_array(tensor)
    except DataError:
        raise
    except (ValueError, TypeError, OverflowError, OSError) as error:
        raise DataError(f"{what}, of shape {tuple(tensor.dims)}, is truncated or corrupt ({error}).") from None
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


def _external(tensor: Any, folder: Path | None, nbytes: int, what: str) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    if folder is None:
        raise DataError(f"{what} lies in the file {location!r}. Pass the model's path, so that it can be found.")
    path = (folder / location).resolve()  # through links, which may also lead out
    if os.path.isabs(location) or not path.is_relative_to(folder.resolve()):
        raise DataError(f"{what} has external data at {location!r}, which is outside the model's folder.")
    if not path.is_file():
        raise DataError(f"{what} has external data at {location!r}, but there is no such file.")
    if not 0 <= offset <= path.stat().st_size - nbytes or int(entries.get("length", nbytes)) != nbytes:
        raise DataError(f"{what} needs {nbytes:,} bytes at {offset:,} of {location!r}, which is truncated or wrong.")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(nbytes)
