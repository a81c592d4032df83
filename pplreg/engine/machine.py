"""The threads, the memory and the platform that this machine stands for."""

import math
import os
import re
import resource
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from pplreg.core.backends import architecture
from pplreg.engine.protocol import Device, Inventory

# Build options and x86 extensions that choose no kernel of their own: they do not make another platform.
_NOT_PLATFORM = {"openmp", "repack", "aarch64_repack", "llamafile", "accelerate", "sse3", "ssse3", "bmi2"}
_EMULATED = re.compile(r" \(dev p\d+/v\d+\)$")  # one GPU that stands in for several
_MOST_THREADS = 32


def usable_cpus() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container may show more processors than it may use
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


@cache
def fast_cores() -> int:
    """Without efficiency cores or a core's second thread: ggml's threads wait for the slowest at every op."""
    count = usable_cpus()
    with suppress(OSError, ValueError):
        if sys.platform == "darwin":
            answer = subprocess.run(["sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True)
            count = int(answer.stdout)
        elif count > 4 and Path("/sys/devices/system/cpu/smt/active").read_text().strip() == "1":
            count = max(4, min(count, (os.cpu_count() or count) // 2))
    return count


def default_threads() -> int:
    return min(fast_cores(), _MOST_THREADS)


def available_memory() -> int:
    available: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container may show more than it may use
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available


def memory_for_this_process() -> int:
    """What is free, within the limit that `ulimit -v` sets."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    room = math.inf if limit == resource.RLIM_INFINITY else limit - psutil.Process().memory_info().vms
    return int(max(0, min(available_memory(), room)))


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9_]+", "-", text.lower()).strip("-")


def platform_name(inventory: Inventory, gpu: Device | None) -> str:
    """The backend and GPU, or the architecture, compiled CPU features and BLAS."""
    if gpu:
        return slug(f"{gpu.backend}-{_EMULATED.sub('', gpu.description)}")
    features = sorted({feature.lower() for feature in inventory.cpu_features} - _NOT_PLATFORM)
    blas = [f"blas-{device.description}" for device in inventory.devices if device.backend == "blas"]
    return slug("-".join(["cpu", architecture(), *features, *blas]))
