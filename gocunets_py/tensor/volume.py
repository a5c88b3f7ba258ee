"""An array in a device's memory."""

from collections.abc import Sequence
from numbers import Integral
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..errors import ConfigError, DataError, ShapeError
from . import device as devices
from . import dlpack
from .device import Device, Memory
from .dtypes import DType, as_dtype, as_numbers, convert
from .layout import Layout, Shape, as_layout, as_shape, check_limits, dense_strides, memory_order, span

ALIGNMENT = 16  # what vector loads and the vendors' libraries ask of a pointer


class Form(NamedTuple):
    """All that a plan needs to know of a volume, short of its address."""

    shape: Shape
    dtype: DType
    strides: Shape
    aligned: bool = True

    @classmethod
    def dense(cls, shape: Shape, dtype: DType, layout: Layout = "channels_first") -> "Form":
        return cls(shape, dtype, dense_strides(shape, layout))

    @property
    def nbytes(self) -> int:
        return span(self.shape, self.strides) * self.dtype.itemsize

    @property
    def repeats_cells(self) -> bool:
        """Whether two cells may share an address: the axes, by rising stride, do not each step over those before."""
        reach = 1
        for stride, extent in sorted(zip(self.strides, self.shape)):
            if extent > 1 and stride < reach:
                return 0 not in self.shape
            reach += (extent - 1) * stride
        return False

    def over(self, data: np.ndarray) -> np.ndarray:
        """A flat array of bytes, seen in this form."""
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, data, strides=strides if self.nbytes else None)


class Volume:
    """An array on a handler's device. Its memory is freed when the last view of it goes.

    Shapes are logical, `(N, C, *spatial)`, in either layout. Strides count elements.

    >>> x = gn.Volume.from_numpy(h, images, layout="channels_last", dtype="bfloat16")
    >>> x[:, :2].to_numpy().shape  # a slice is a view
    (2, 2, 8, 8)
    """

    __slots__ = ("__weakref__", "_device", "_form", "_layout", "_memory", "_pointer")
    _device: Device
    _form: Form
    _layout: Layout
    _memory: Memory
    _pointer: int

    def __init__(self, *_: Any, **__: Any) -> None:
        raise ConfigError("Make a Volume with Volume.from_numpy(h, array) or Volume.zeros(h, shape).")

    @classmethod
    def _wrap(cls, device: Device, memory: Memory, form: Form, layout: Layout, offset: int = 0) -> "Volume":
        volume = object.__new__(cls)
        volume._device, volume._memory, volume._layout = device, memory, layout
        volume._pointer = memory.pointer + offset
        volume._form = form._replace(aligned=False) if volume._pointer % ALIGNMENT else form
        return volume

    @classmethod
    def _empty(cls, device: Device, form: Form, layout: Layout = "channels_first", *, zeroed: bool = False) -> "Volume":
        return cls._wrap(device, device._allocate(form.nbytes, zeroed=zeroed), form, layout)

    @classmethod
    def _holding(cls, device: Device, array: np.ndarray, layout: Layout = "channels_first") -> "Volume":
        """Like `from_numpy`, without the limit on elements, which a data set may pass."""
        volume = cls._empty(device, Form.dense(array.shape, array.dtype, layout), layout)
        volume.copy_from(array)
        return volume

    @classmethod
    def zeros(
        cls, h: Device | None, shape: Sequence[int], *, layout: str = "channels_first", dtype: Any = "float32"
    ) -> "Volume":
        """A volume of zeros."""
        order = as_layout(layout)
        form = Form.dense(check_limits(as_shape(shape)), as_dtype(dtype), order)
        return cls._empty(devices.resolve(h), form, order, zeroed=True)

    @classmethod
    def from_numpy(cls, h: Device | None, array: Any, *, layout: str = "channels_first", dtype: Any = None) -> "Volume":
        """A copy of `array`, whose shape is the logical one whatever the layout. `dtype=None` keeps its type."""
        if isinstance(array, np.ndarray):
            check_limits(array.shape)  # before any conversion copies it
        array = as_numbers(array)
        check_limits(array.shape)
        order = as_layout(layout)
        return cls._holding(devices.resolve(h), array if dtype is None else convert(array, as_dtype(dtype)), order)

    @classmethod
    def from_pointer(
        cls,
        h: Device | None,
        address: int,
        shape: Sequence[int],
        *,
        dtype: Any,
        strides: Sequence[int] | None = None,
        owner: object = None,
    ) -> "Volume":
        """A view of memory on `h`'s device that someone else frees. It keeps `owner` alive."""
        extents, dtype = check_limits(as_shape(shape)), as_dtype(dtype)
        given = np.asarray(dense_strides(extents) if strides is None else strides)
        if given.shape != (len(extents),) or (given.size and (given.dtype.kind not in "iu" or given.min() < 0)):
            raise ShapeError(f"The shape {extents} needs {len(extents)} strides, none negative, but got {strides}.")
        steps = tuple(given.tolist())
        if not isinstance(address, Integral) or (address <= 0 and 0 not in extents) or address % dtype.itemsize:
            raise ConfigError(f"The address of {dtype} data is a positive multiple of {dtype.itemsize}, not {address}.")
        last = len(extents) > 2 and extents[1] > 1 and steps[1] < steps[-1]
        layout: Layout = "channels_last" if last else "channels_first"
        return cls._wrap(
            devices.resolve(h), Memory(int(address), owner, borrowed=True), Form(extents, dtype, steps), layout
        )

    @classmethod
    def from_dlpack(cls, h: Device | None, other: Any) -> "Volume":
        """A view of a NumPy, CuPy or PyTorch array on `h`'s device, which it keeps alive. It never copies.

        `h`'s work waits for what has been queued on the lender's current stream so far.
        """
        return cls.from_pointer(h, **dlpack.borrow(devices.resolve(h), other))

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """Lends the memory, which lives until the consumer lets go. `stream` waits for the work queued so far."""
        return dlpack.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self._device)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return dlpack.cuda_array_interface(self)

    @property
    def shape(self) -> Shape:
        """The logical extents, the same in both layouts."""
        return self._form.shape

    @property
    def dtype(self) -> DType:
        """The NumPy type of the elements."""
        return self._form.dtype

    @property
    def strides(self) -> Shape:
        """The elements, not bytes, between neighbours along each axis."""
        return self._form.strides

    @property
    def layout(self) -> Layout:
        """The order of the memory: "channels_first" or "channels_last"."""
        return self._layout

    @property
    def pointer(self) -> int:
        """The first element's address on the device."""
        self._memory.borrowed = True  # whoever has the address may write there unseen
        return self._pointer

    def to_numpy(self) -> np.ndarray:
        """A copy on the host, in C order. Waits for the device."""
        return np.asarray(self._downloaded(), order="C")

    def _downloaded(self) -> np.ndarray:
        """A copy on the host, in the order that it has on the device."""
        return self._form.over(self._device._download(self._pointer, self._form.nbytes))

    def copy_from(self, array: Any) -> None:
        """Overwrites the contents with an array of the same shape."""
        array = as_numbers(array.to_numpy() if isinstance(array, Volume) else array)
        if array.shape != self.shape:
            raise ShapeError(f"Cannot copy an array of shape {array.shape} into a Volume of shape {self.shape}.")
        array = convert(array, self.dtype)
        with self._device._turn():
            if self.strides == dense_strides(self.shape, self._layout):
                data = array.transpose(memory_order(array.ndim, self._layout)).ravel().view(np.uint8)
            else:
                data = self._device._download(self._pointer, self._form.nbytes)  # the gaps belong to other views
                self._form.over(data)[...] = array
            self._device._upload(self._pointer, data)
            self._note_write()

    def _note_write(self) -> None:
        memory = self._memory
        memory.version += 1
        if memory.writes is not None:
            memory.writes[self._pointer, self._form] = memory.version

    def _written_since(self, version: int) -> bool:
        """Whether a cell of this volume has been written since its memory was at `version`."""
        memory = self._memory
        if memory.writes is None or not memory.sliced <= version < memory.version:
            return memory.version != version
        return any(when > version and _meet(self._pointer, self._form, *view) for view, when in memory.writes.items())

    def __getitem__(self, key: slice | tuple[slice, ...]) -> "Volume":
        """A view that shares this memory. Only slices with positive steps, so every axis stays."""
        parts = key if isinstance(key, tuple) else (key,)
        if len(parts) > len(self.shape) or not all(map(_is_forward_slice, parts)):
            raise ShapeError(f"A Volume of shape {self.shape} takes one forward slice an axis, such as [:, 2:4].")
        cells = [range(n)[part] for n, part in zip(self.shape, parts + (slice(None),) * len(self.shape))]
        strides = tuple(stride * axis.step for stride, axis in zip(self.strides, cells))
        offset = sum(stride * axis.start for stride, axis in zip(self.strides, cells)) * self.dtype.itemsize
        if self._memory.writes is None:
            self._memory.writes, self._memory.sliced = {}, self._memory.version
        form = Form(tuple(map(len, cells)), self.dtype, strides)
        return self._wrap(self._device, self._memory, form, self._layout, self._pointer - self._memory.pointer + offset)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise DataError("A Volume lives on its handler's device. Call its to_numpy() for an array.")

    def __repr__(self) -> str:
        return f"Volume({self.shape}, {self.dtype}, {self._layout}, on {self._device.backend})"


def _is_forward_slice(part: Any) -> bool:
    if not isinstance(part, slice):
        return False
    whole = all(bound is None or isinstance(bound, Integral) for bound in (part.start, part.stop, part.step))
    return whole and (part.step is None or part.step > 0)


def overlap(a: Volume, b: Volume) -> bool:
    """Whether two volumes on one device have a byte in common. Interleaved views need not."""
    if not (a._memory is b._memory or a._memory.borrowed or b._memory.borrowed):
        return False
    return _meet(a._pointer, a._form, b._pointer, b._form)


def _meet(a: int, a_form: Form, b: int, b_form: Form) -> bool:
    if max(a, b) >= min(a + a_form.nbytes, b + b_form.nbytes):
        return False
    return bool(np.shares_memory(_addresses(a, a_form), _addresses(b, b_form)))


def _addresses(pointer: int, form: Form) -> np.ndarray:
    """An array at a device's address, for NumPy to reason about. It must never be read."""
    size = form.dtype.itemsize
    interface = {
        "version": 3,
        "data": (pointer, True),
        "typestr": f"|V{size}",
        "shape": form.shape,
        "strides": tuple(stride * size for stride in form.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
