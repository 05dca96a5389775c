"""How much more memory this process can take."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_HIERARCHY = Path("/sys/fs/cgroup")
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""By controller, for cgroup versions 2 and 1: the limit, the use, and the cache that can be given back."""


def free_memory() -> int:
    """Bytes: the least that the machine, `ulimit` and a container's or batch job's cgroup leave."""
    return max(0, min([psutil.virtual_memory().available, *_below_ulimits(), *_below_cgroup_limits()]))


def _below_ulimits() -> Iterator[int]:
    process = psutil.Process()
    if hasattr(process, "rlimit"):  # macOS and Windows enforce none.
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken


def _below_cgroup_limits() -> Iterator[int]:
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        (limit, use, cache), own = _CGROUP_FILES[controller], Path(group.lstrip("/"))
        # Any ancestor's limit binds, and a container sees its own group as the root.
        for folder in (_HIERARCHY / controller / path for path in (own, *own.parents)):
            try:
                free = int((folder / limit).read_text()) - int((folder / use).read_text())
            except (OSError, ValueError):  # It is hidden, or its limit is "max".
                continue
            yield free + _statistics(folder / "memory.stat").get(cache, 0)


def _statistics(path: Path) -> dict[str, int]:
    lines = path.read_text().splitlines() if path.exists() else ()
    return {name: int(value) for name, value in map(str.split, lines)}
