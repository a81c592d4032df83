"""Shows the engine, its devices, the caches, and what is missing."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pplreg.commands.workspace import Workspace
from pplreg.core.case import FIXED, SAMPLE, WIKITEXT
from pplreg.core.errors import PplregError
from pplreg.engine import native
from pplreg.engine.machine import default_threads
from pplreg.inputs.corpus import load_corpus
from pplreg.store.baselines import BaselineStore
from pplreg.store.files import cache_dir, cache_root, shipped

Rows = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class Line:
    topic: str
    text: str
    problem: bool = False


def _tools(workspace: Workspace) -> Rows:
    yield "compiler", " ".join(native.compiler())
    yield "cmake", shutil.which("cmake") or "not found; only --build and --against REF need it"


def _engine(workspace: Workspace) -> Rows:
    engine = workspace.engines.tested
    if engine.build.source:
        yield "sources", str(engine.build.source)
    yield (
        "libraries",
        f"{', '.join(path.name for path in engine.build.all_libraries())} in "
        f"{engine.build.libraries[-1].parent}",
    )
    yield "headers", ", ".join(map(str, engine.build.includes))
    yield "engine", str(engine.info)
    for device in engine.inventory.devices:
        facts = [device.backend, *["integrated"] * device.integrated, *["in use"] * (device in engine.gpus)]
        yield "device", f"{device.name}: {device.description} ({', '.join(facts)})"
    yield "CPU features", " ".join(engine.inventory.cpu_features)
    yield "threads", str(default_threads())
    for backend in engine.idle_gpu_backends:
        yield "missing", f"{backend} is built in, but sees no device; check its driver"
    yield "platform", engine.platform
    for label, root in (("baselines", workspace.options.baselines), ("shipped", shipped("baselines"))):
        counts = {
            corpus: BaselineStore(root).count(engine.platform, corpus) for corpus in (WIKITEXT, SAMPLE, FIXED)
        }
        yield label, f"{root}: " + ", ".join(f"{count} for {corpus}" for corpus, count in counts.items())


def _others(workspace: Workspace) -> Rows:
    yield "quantizer", str(workspace.engines.bundled.info)
    if workspace.engines.against:
        yield "against", f"{workspace.engines.against.info} on {workspace.engines.against.platform}"


def _caches(workspace: Workspace) -> Rows:
    models = list(cache_dir("models").glob("*.gguf"))
    size = sum(path.lstat().st_size for path in cache_root().rglob("*"))
    free = shutil.disk_usage(cache_root()).free
    yield (
        "cache",
        f"{cache_root()}: {len(models)} models, {size / 1e9:.1f} GB in all, {free / 1e9:.0f} GB free",
    )


def _corpus(workspace: Workspace) -> Rows:
    named = os.environ.get("PPLREG_WIKITEXT")
    if named or (cache_dir("corpora") / "wiki.test.raw").exists():
        load_corpus(WIKITEXT)
        yield WIKITEXT, f"{named or 'cached'}, and its hash is right"
    else:
        yield WIKITEXT, "not cached; it is fetched on first use, or read from PPLREG_WIKITEXT"


def doctor(workspace: Workspace) -> list[Line]:
    examinations: dict[str, Callable[[Workspace], Rows]] = {
        "tools": _tools,
        "engine": _engine,
        "other engines": _others,
        "cache": _caches,
        WIKITEXT: _corpus,
    }
    lines: list[Line] = []
    for topic, examine in examinations.items():
        try:
            for row in examine(workspace):
                lines.append(Line(*row))
        except PplregError as error:
            lines.append(Line(topic, str(error), problem=True))
    return lines
