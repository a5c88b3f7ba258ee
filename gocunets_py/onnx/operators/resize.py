"""Resize, with all of its ways to place the new cells among the old."""

from typing import Literal

import numpy as np

from ...errors import DataError
from ...ir.elementwise import cast, where, widen
from ...ir.graph import Value
from ...ir.reshaping import as_axis
from ...ops.resizing import Filter, mix, on_axis
from ...ops.selection import take
from ...tensor.dtypes import FLOAT32, is_float
from ...tensor.layout import as_shape, check_limits
from .arithmetic import Flag
from .table import Ints, Static, ints, operator, require_small

Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


def _places(transformation: str, n: int, size: int, scale: float, region: tuple[float, float]) -> np.ndarray:
    """Where each of `size` new cells lies among `n` old ones."""
    cells = np.arange(size, dtype=np.float64)
    match transformation:
        case "asymmetric":
            return cells / scale
        case "tf_half_pixel_for_nn":
            return (cells + 0.5) / scale
        case "align_corners":
            return cells * (n - 1) / max(size - 1, 1)
        case "tf_crop_and_resize":
            start, width = region[0] * (n - 1), (region[1] - region[0]) * (n - 1)
            return start + (cells * width / (size - 1) if size > 1 else cells + width / 2)
        case "pytorch_half_pixel" if size == 1:
            return cells
    shift = (n - size / scale) / 2 if transformation == "half_pixel_symmetric" else 0
    return shift + (cells + 0.5) / scale - 0.5


def _nearest(places: np.ndarray, rounding: str) -> np.ndarray:
    places = places.round(9)  # a place that is a tie, or whole, but for the division
    if rounding.startswith("round"):
        return np.ceil(places - 0.5) if rounding.endswith("floor") else np.floor(places + 0.5)
    return np.floor(places) if rounding == "floor" else np.ceil(places)


def _targets(extents: list[int], scales: Static | None, sizes: Static | None, policy: str) -> list[tuple[int, float]]:
    """Each axis's new extent and its scale."""
    if sizes is not None and sizes.size:
        ratios = [size / n for size, n in zip(ints(sizes), extents, strict=True)]
        if policy == "stretch":
            return list(zip(ints(sizes), ratios))
        ratio = min(ratios) if policy == "not_larger" else max(ratios)
        return [(int(n * ratio + 0.5), ratio) for n in extents]
    if scales is None or scales.size != len(extents) or not (scales > 0).all():
        raise DataError(f"needs sizes, or {len(extents)} positive scales.")
    return [(int(np.float32(n) * scale), float(scale)) for n, scale in zip(extents, scales.ravel())]


@operator("Resize", foldable=False)
def resize(
    x: Value,
    roi: Static | None = None,
    scales: Static | None = None,
    sizes: Static | None = None,
    *,
    antialias: Flag = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    which = list(range(x.ndim)) if axes is None else [as_axis(axis, x.shape) for axis in axes]
    targets = _targets([x.shape[axis] for axis in which], scales, sizes, keep_aspect_ratio_policy)
    check_limits(as_shape(size for size, _ in targets))
    crops, regions = coordinate_transformation_mode == "tf_crop_and_resize", [(0.0, 1.0)] * len(which)
    if crops and roi is not None and roi.size:
        regions = [(float(start), float(end)) for start, end in roi.reshape(2, len(which)).T]
    if mode != "nearest" and not is_float(x.dtype):
        raise DataError(f"can resize {x.dtype} only in mode 'nearest', not {mode!r}.")
    kernel = Filter(cubic_coeff_a if mode == "cubic" else None, bool(antialias), bool(exclude_outside))
    y, outside = widen(x), []
    for axis, (size, scale), region in zip(which, targets, regions):
        n = x.shape[axis]
        if size == n and scale == 1 and region == (0, 1):
            continue
        require_small(size, "positions")
        places = _places(coordinate_transformation_mode, n, size, scale, region)
        if mode == "nearest":
            y = take(y, axis, _nearest(places, nearest_mode).clip(0, n - 1).astype(np.int64))
        else:
            y = mix(y, axis, *kernel.taps(places, n, scale))
        if crops:
            outside.append(on_axis(((places < 0) | (places > n - 1)).astype(FLOAT32), axis, y) > 0)
    for mask in outside:
        y = where(mask, extrapolation_value, y)
    return cast(y, x.dtype)


@operator("Upsample", foldable=False)
def upsample(x: Value, scales: Static, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest") -> Value:
    """Also Resize, in opset 10."""
    for axis, scale in zip(range(x.ndim), scales.ravel(), strict=True):
        x = resize(
            x,
            scales=scale.reshape(1),
            axes=(axis,),
            coordinate_transformation_mode="asymmetric",
            mode="nearest" if mode == "nearest" else "linear",
            nearest_mode="floor" if scale >= 1 else "ceil",
        )
    return x
