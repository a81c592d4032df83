"""NVIDIA's compute-sanitizer: where it is, how a process is started under it, and what it reports."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from pplreg.core.backends import backend_named
from pplreg.core.errors import PplregError
from pplreg.core.runs import Hazard, RunRequest, Tool
from pplreg.engine.build.discovery import cuda_homes
from pplreg.engine.coverage.sought import family
from pplreg.engine.engine import Engine
from pplreg.engine.supervisor import EngineDied
from pplreg.engine.worker import Worker
from pplreg.store.files import cache_dir

_SLOWDOWN = 10  # of the time that a call may take
# The driver's refusals are no faults of a kernel; ggml asks for some on purpose.
_FLAGS: dict[Tool, tuple[str, ...]] = {"racecheck": (), "memcheck": ("--report-api-errors", "no")}
_REPORTS: dict[Tool, str] = {
    "racecheck": r"^=+ (?:Error|Warning): (Race) reported between \w+ access at (.*)",
    "memcheck": r"^=+ ((?:Invalid|Misaligned|Illegal|Out-of-range) .*?)(?: of size .*)?\n=+ +at (.*)",
}
# Newer versions write KERNEL+0x10 in FILE:LINE, and older ones 0x10 in FILE:LINE:KERNEL.
_PLACE = re.compile(r"([\w.-]+\.(?:cu|cuh|h|hpp):\d+)")
_BESIDE_THE_NAME = re.compile(r"^0x\w+ in (\S+:\d+:)?|\+0x.*| in \S+:\d+.*| \[\d+ hazards?\]")
_SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+)", re.MULTILINE)


def find(engine: Engine) -> Path | None:
    if not (name := backend_named(engine.backend).sanitizer):
        return None
    folders = [os.environ.get("PATH", ""), *(str(home / "bin") for home in cuda_homes(engine.build))]
    return Path(found) if (found := shutil.which(name, path=os.pathsep.join(folders))) else None


def hazards(log: str, tool: Tool) -> list[Hazard]:
    """One for each kernel. A log that does not end in a clean summary vouches for nothing."""
    found: dict[str, Hazard] = {}
    for what, where in re.findall(_REPORTS[tool], log, re.MULTILINE):
        kernel, place = family(_BESIDE_THE_NAME.sub("", where) or "?"), _PLACE.search(where)
        found.setdefault(kernel, Hazard(tool, kernel, what.lower(), place[1] if place else None))
    if not found and _SUMMARY.findall(log) != ["0"]:
        said = " | ".join(line.lstrip("= ") for line in log.strip().splitlines()[-3:]) or "nothing"
        raise PplregError(f"{tool} gave no verdict, and said: {said}. Check that it works on this GPU.")
    return list(found.values())


def run(
    program: Path, tool: Tool, start: Callable[[tuple[str, ...]], Worker], request: RunRequest
) -> list[Hazard]:
    """In a process of its own, as only its end vouches that the tool has told all."""
    with tempfile.NamedTemporaryFile(dir=cache_dir("scratch")) as log:
        flags = ("--tool", tool, "--target-processes", "all", "--log-file", log.name, *_FLAGS[tool])
        worker, death = start((str(program), *flags)), None
        worker.timeout *= _SLOWDOWN
        try:
            worker.run(request)
        except EngineDied as error:  # memcheck ends a kernel at its first stray access
            death = error
        finally:
            worker.finish()
        found = hazards(Path(log.name).read_text(errors="replace"), tool)
    if death and not found:  # the tool may be the cause, and the case's own run has not died
        raise PplregError(f"{death} under {tool}, which reported nothing. Check that it works on this GPU.")
    return found
