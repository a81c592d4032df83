"""Shows the engine, its devices, the caches, and what is missing."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pplreg.commands.cache import summary
from pplreg.core.case import FIXED, SAMPLE, WIKITEXT
from pplreg.core.errors import PplregError
from pplreg.engine import native
from pplreg.engine.machine import default_threads
from pplreg.inputs.corpus import load_corpus
from pplreg.runner.runner import Runner
from pplreg.store import cache
from pplreg.store.baselines import BaselineStore
from pplreg.store.files import cache_dir, shipped

Rows = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class Line:
    topic: str
    text: str
    problem: bool = False


def _tools(runner: Runner) -> Rows:
    yield "compiler", " ".join(native.compiler())
    yield "cmake", shutil.which("cmake") or "not found; only --build and --against REF need it"


def _engine(runner: Runner) -> Rows:
    engine = runner.engines.tested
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
    for label, root in (("baselines", runner.options.baselines), ("shipped", shipped("baselines"))):
        counts = {
            corpus: BaselineStore(root).count(engine.platform, corpus) for corpus in (WIKITEXT, SAMPLE, FIXED)
        }
        yield label, f"{root}: " + ", ".join(f"{count} for {corpus}" for corpus, count in counts.items())


def _others(runner: Runner) -> Rows:
    yield "quantizer", str(runner.engines.bundled.info)
    if runner.engines.against:
        yield "against", f"{runner.engines.against.info} on {runner.engines.against.platform}"


def _caches(runner: Runner) -> Rows:
    free = shutil.disk_usage(cache_dir("models")).free
    yield (
        "cache",
        f"{summary(list(cache.entries()), cache.limit())}; {free / 1e9:.0f} GB of the disk are free",
    )


def _corpus(runner: Runner) -> Rows:
    named = os.environ.get("PPLREG_WIKITEXT")
    if named or (cache_dir("corpora") / "wiki.test.raw").exists():
        load_corpus(WIKITEXT)
        yield WIKITEXT, f"{named or 'cached'}, and its hash is right"
    else:
        yield WIKITEXT, "not cached; it is fetched on first use, or read from PPLREG_WIKITEXT"


def doctor(runner: Runner) -> list[Line]:
    examinations: dict[str, Callable[[Runner], Rows]] = {
        "tools": _tools,
        "engine": _engine,
        "other engines": _others,
        "cache": _caches,
        WIKITEXT: _corpus,
    }
    lines: list[Line] = []
    for topic, examine in examinations.items():
        try:
            for row in examine(runner):
                lines.append(Line(*row))
        except PplregError as error:
            lines.append(Line(topic, str(error), problem=True))
    return lines
