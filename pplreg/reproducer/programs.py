"""Small C programs that print an error, and exit 1 where it is beyond their limit."""

import math
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jinja2

from pplreg.core.exhibit import Exhibit
from pplreg.core.runs import Job, Role
from pplreg.engine.build.discovery import library_name
from pplreg.engine.native import compiler
from pplreg.reproducer.scene import BUILDS, Ran, Scene

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["array"] = lambda values: "{" + ", ".join(map(str, values)) + "}"
_TEMPLATES.filters["plain"] = lambda text: re.sub(r"[^\w .()#-]", "_", text, flags=re.ASCII)
_APART = 4  # the faulty build's error must be so many times the sound one's
_LEAST = 1e-14
_FLAGS = "-w -I$SRC/include -I$SRC/ggml/include -L$LIB -Wl,-rpath,$LIB -lggml-base -lggml -lllama -lm"


def _run(scene: Scene, role: Role, job: Job, source: Path) -> Ran | None:
    """None where this build's API is another."""
    build = scene.engine(role).build
    libraries = [each for each in build.libraries if library_name(each) in ("llama", "ggml", "ggml-base")]
    with tempfile.TemporaryDirectory(dir=scene.folder.parent) as scratch:
        program, flags = Path(scratch, "program"), [f"-I{folder}" for folder in build.includes]
        flags += [*map(str, libraries), f"-Wl,-rpath,{libraries[0].parent}", "-lm"]
        if subprocess.run([*compiler(), source, *flags, "-o", program], capture_output=True).returncode:
            return None
        return scene.run(role, job, [program], {"BACKENDS": str(build.backend_folder)})


def _error(ran: Ran) -> float:
    found = re.search(r"(?m)^error: (\S+)", ran.output)
    return float(found[1]) if found and not ran.death and math.isfinite(float(found[1])) else math.inf


def _limit(runs: list[Ran], bound: float) -> float | None:
    """What rounding explains, if that tells the builds apart; or else halfway between them."""
    faulty, *sound = map(_error, runs)
    if faulty > bound > max(sound, default=0) or (not sound and faulty == math.inf):
        return bound
    if not sound or not faulty > _APART * (least := max(sound[0], _LEAST)):
        return None
    return math.sqrt(least * min(faulty, 1e4 * least))


def _told(ran: Ran) -> str:
    return ran.death or f"exits {ran.code}: {ran.output.strip().splitlines()[-1]}"


def exhibit(scene: Scene, job: Job, title: str, name: str, bound: float, **facts: Any) -> Exhibit | None:
    """`bound` is the error that a sound engine stays within, as far as that is known."""
    source = scene.folder / f"{name}.c"

    def runs_with(limit: float) -> list[Ran]:
        source.write_text(
            _TEMPLATES.get_template(f"{name}.c.jinja").render(limit=f"{limit:.2g}", job=job, **facts)
        )
        runs = [_run(scene, role, job, source) for role in scene.roles]
        # Exit code 2 says that it could not even set the work up.
        return [] if any(each is None or each.code == 2 for each in runs) else list(filter(None, runs))

    if (runs := runs_with(bound)) and (limit := _limit(runs, bound)) not in (None, bound):
        runs = runs_with(limit or bound)
    if not runs or runs[0].code == 0 or any(each.code != 0 for each in runs[1:]):
        source.unlink()
        return None
    commands = [
        *scene.preparation,
        f"cc {name}.c {_FLAGS} -o {name}",
        f"BACKENDS=$LIB {scene.command(job, f'./{name}')}",
    ]
    rows = [(f"{BUILDS[role]} build", _told(ran)) for role, ran in zip(scene.roles, runs, strict=True)]
    return Exhibit(title, commands, rows)
