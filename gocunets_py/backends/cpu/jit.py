"""Turns LLVM IR into functions of this process."""

import ctypes
import functools
import hashlib
import itertools
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple, cast

from ...errors import BackendError
from ...planner.backend import Library
from ...support.lru import LruCache
from ..cache import DiskCache
from .ir import joined
from .machine import Processor

KEPT_FUNCTIONS = 2048  # besides those that a program still uses
BATCH_CHARACTERS = 100_000  # of source; LLVM takes as long to start on a module as to compile a small function
MAX_COMPILERS = 8  # more would wait for Python to write their sources


class Function(NamedTuple):
    address: int
    library: Any  # which keeps it there


_lock = threading.Lock()  # handlers share LLVM's objects
_names = itertools.count()
_loaded = LruCache[Function](KEPT_FUNCTIONS)


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


def library() -> Library:
    llvm = _llvm()
    return Library("LLVM", ".".join(map(str, llvm.llvm_version_info)), llvm.__path__[0])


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
    with _context() as context, llvm.parse_assembly(source, context) as module, llvm.ffi.OutputString() as error:
        module.triple, module.data_layout = processor.triple, str(target.target_data)
        module.verify()
        # `emit_object` would hold llvmlite's one lock. Threads with a context and a target of their own need none.
        calls = llvm.ffi.lib
        if not (buffer := calls.LLVMPY_TargetMachineEmitToMemory._cfn(target, module, 1, error)):
            raise BackendError(f"The cpu backend could not compile its code: {error}")
    image = ctypes.string_at(calls.LLVMPY_GetBufferStart(buffer), calls.LLVMPY_GetBufferSize(buffer))
    calls.LLVMPY_DisposeMemoryBuffer(buffer)
    return image


def _link(image: bytes, names: Sequence[str]) -> dict[str, Function]:
    builder = _llvm().JITLibraryBuilder().add_object_img(image).add_current_process()
    for name in names:
        builder.export_symbol(name)
    try:
        linked = builder.link(_linker(), f"library{next(_names)}")
    except RuntimeError as error:
        raise BackendError(f"The cpu backend could not load its compiled code: {error}") from error
    return {name: Function(linked[name], linked) for name in names}


def _disk(processor: Processor) -> DiskCache:
    return DiskCache(processor, _llvm().llvm_version_info)


def load_module(source: str, processor: Processor, names: Sequence[str]) -> dict[str, Function]:
    with _lock:
        if (image := _disk(processor).get(source)) is None:
            _disk(processor).put(source, image := object_code(source, processor, True))
        return _link(image, names)


def load(sources: Iterable[str], processor: Processor, optimised: bool, threads: int) -> list[Function]:
    """Each source's function. Those that are new are compiled in batches, while later sources are still being written.

    On disk a function's entry names its batch, whose entry holds the names and the code of all its functions.
    """
    disk = _disk(processor) if optimised else None  # unoptimised code is made about as quickly as it is read
    names, found, batch = list[str](), dict[str, Function | None](), dict[str, str]()
    compiling: list[tuple[list[str], Future[bytes]]] = []
    with _lock, ExitStack() as stack:
        workers = ThreadPoolExecutor(min(threads, MAX_COMPILERS), "gocunets-llvm")
        stack.callback(workers.shutdown, cancel_futures=True)
        for source in sources:
            names.append(name := "f" + hashlib.sha256(source.encode()).hexdigest()[:32])
            if name in found:
                continue
            if (key := (name, processor, optimised)) in _loaded:
                found[name] = _loaded.get(key, Function)
            elif not (disk and _recall(disk, name, found)):
                found[name], batch[name] = None, source
                if sum(map(len, batch.values())) > BATCH_CHARACTERS:
                    compiling.append((list(batch), workers.submit(object_code, joined(batch), processor, optimised)))
                    batch.clear()
        last = [(list(batch), object_code(joined(batch), processor, optimised))] if batch else []
        for members, image in itertools.chain(last, ((members, job.result()) for members, job in compiling)):
            found |= _link(image, members)
            if disk:
                title = hashlib.sha256(image).hexdigest()
                entry = " ".join(members).encode() + b"\n" + image
                disk.put_all({title: entry} | dict.fromkeys(members, title.encode()))
        return [_loaded.get((name, processor, optimised), cast(Any, found.get), name) for name in names]


def _recall(disk: DiskCache, name: str, found: dict[str, Function | None]) -> bool:
    """Adds the whole batch that the function was compiled in."""
    if (title := disk.get(name)) and (entry := disk.get(title.decode())):
        members, _, image = entry.partition(b"\n")
        found |= _link(image, members.decode().split())
    return name in found
