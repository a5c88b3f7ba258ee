"""Turns LLVM IR into functions of this process."""

import functools
import itertools
import threading
from typing import Any

from ...errors import BackendError
from ...planner.backend import Library
from ..cache import DiskCache
from .machine import Processor

KEPT_FUNCTIONS = 2048  # besides those that a program still uses

_lock = threading.Lock()  # handlers share LLVM's objects
_names = itertools.count()


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


def library() -> Library:
    llvm = _llvm()
    return Library("LLVM", ".".join(map(str, llvm.llvm_version_info)), llvm.__path__[0])


@functools.cache
def _target(processor: Processor, optimised: bool) -> Any:
    target = _llvm().Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, 2 * optimised, "pic", "small")


@functools.cache
def _linker() -> Any:
    return _llvm().create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def _context() -> Any:
    llvm = _llvm()
    if llvm.llvm_version_info[0] > 15:
        return llvm.create_context()
    # llvmlite 0.44, which Colab's Numba needs, offers `ptr` only through a switch that would reach Numba too.
    return llvm.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True))


def object_code(source: str, processor: Processor, optimised: bool) -> bytes:
    """The source comes vectorised and hoisted, so it goes straight to the code generator."""
    llvm, target = _llvm(), _target(processor, optimised)
    with _context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = processor.triple, str(target.target_data)
        module.verify()
        return target.emit_object(module)


@functools.lru_cache(KEPT_FUNCTIONS)
def load(source: str, processor: Processor, optimised: bool, exports: tuple[str, ...] = ("run",)) -> Any:
    """A library that gives an address for each of `exports`, valid for as long as it lives."""
    with _lock:
        if optimised:
            disk = DiskCache(processor, _llvm().llvm_version_info)
            if (image := disk.get(source)) is None:
                disk.put(source, image := object_code(source, processor, optimised))
        else:
            image = object_code(source, processor, optimised)  # about as quick as the disk
        builder = _llvm().JITLibraryBuilder().add_object_img(image).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        try:
            return builder.link(_linker(), f"library{next(_names)}")
        except RuntimeError as error:
            raise BackendError(f"The cpu backend could not load its compiled code: {error}") from error
