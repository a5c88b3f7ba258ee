"""The cores and the memory that this process may use. Containers, Slurm and systemd limit them by cgroup."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")
# A limit's file, the usage's, and what `memory.stat` calls the page cache, in cgroups of version 2 and of version 1.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def _cgroups(controller: str) -> Iterator[Path]:
    """The process's own and all above it, since each may set a limit. A container sees its own as the top one."""
    with suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (ROOT / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def _table(file: Path) -> dict[str, int]:
    return {name.rstrip(":"): int(number) for name, number, *_ in map(str.split, file.read_text().splitlines())}


def usable_cores() -> int:
    """The fewer of the cores that the process may run on and those that its cgroups pay for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join((group / name).read_text() for name in files).split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def available_memory() -> int:
    """The bytes that the process can still take. The page cache counts as free, since the system gives it up."""
    room = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    room += [limit for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA) if (limit := resource.getrlimit(kind)[0]) > 0]
    with suppress(OSError, KeyError):
        machine = _table(ROOT / "proc/meminfo")
        room.append(1024 * (machine["MemAvailable"] + machine["SwapFree"]))
    for group in _cgroups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                left = int((group / limit_file).read_text()) - int((group / usage_file).read_text())
                kinds = _table(group / "memory.stat")
                room.append(left + kinds.get(f"{prefix}active_file", 0) + kinds.get(f"{prefix}inactive_file", 0))
    return max(0, min(room))
