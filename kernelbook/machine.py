"""What this machine is."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CONTROL_GROUPS = Path("/sys/fs/cgroup")


def processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def _quotas(root: Path, memberships: str) -> Iterator[float]:
    """In cores: the limits of this process's control group and of those above it, in version 2 or 1."""
    for membership in memberships.splitlines():
        _, controllers, group = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such group in here, or "max"
                quota, period = map(
                    int, " ".join((root / controllers / folder / name).read_text() for name in names).split()
                )
                if quota > 0:
                    yield quota / period


def cores() -> int:
    """Those that this process may use. Threads beyond a container's quota would all be stopped while they spin."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memberships = _MEMBERSHIPS.read_text() if _MEMBERSHIPS.exists() else ""
    return max(int(min([count, *_quotas(_CONTROL_GROUPS, memberships)])), 1)
