"""Which functions and shapes each case runs on the base. It is traced once, and kept."""

import gzip
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from pydantic import TypeAdapter

from pplreg.commands.coverage.probing import CaseTrace, Prober
from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.engine import native
from pplreg.engine.coverage.sought import Traced
from pplreg.engine.coverage.tracing import TracePlan
from pplreg.engine.machine import default_threads
from pplreg.runner.runner import Runner
from pplreg.store.files import cache_dir, digest_of, key_of
from pplreg.store.seals import made_and_sealed

_WHAT_TRACES = ("bridge.c", "child/context.py")


def kept(
    runner: Runner, code: object, traced: Callable[[], Traced], cases: Sequence[Case], twins: bool
) -> dict[str, CaseTrace]:
    """`code` is a key to what is traced."""
    tested, form = runner.engines.tested, TypeAdapter(dict[str, CaseTrace])

    def trace(target: Path) -> None:
        runner.progress.step("tracing which code each case runs on the base; the result is kept")
        with closing(Prober(runner, traced())) as prober:
            prober.probe(cases, twins)
        target.write_bytes(gzip.compress(form.dump_json(prober.traces), 1))

    key = key_of(
        (code, tested.platform, tested.named_devices, tested.contents.environment()),
        (default_threads(), [digest_of(Path(native.__file__).parent / name) for name in _WHAT_TRACES]),
        [case.model_dump() for case in cases],
    )
    path = made_and_sealed(cache_dir("coverage") / f"map-{key}.json.gz", trace)
    return form.validate_json(gzip.decompress(path.read_bytes()))


def of_base(runner: Runner, plan: TracePlan, cases: Sequence[Case]) -> dict[str, CaseTrace]:
    """It only spares work: a case that it lacks is traced on the tested engine."""
    try:
        return kept(runner, *found, cases, twins=True) if (found := plan.traced_base()) else {}
    except PplregError:  # the base does not compile with this build's options
        return {}
