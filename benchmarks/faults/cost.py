"""Times the default suite on unchanged code, and on harmless changes that move the bits of every case."""

import time
from pathlib import Path

import pplreg
from benchmarks.faults import hunts
from benchmarks.faults.planting import Change, Edit, switched_on
from pplreg.core.result import Verdict
from pplreg.report import figures
from pplreg.store.files import shipped

_MOST_TIMES = 2
# They give most cases a real change's noise. A quantized matmul can round that away, but not the last bit.
_NOISY = {"cpu": hunts.BESIDE, "cuda": ("exact-root",)}

LAST_BIT = Change(
    name="last-bit",
    kind="harmless",
    area="graph",
    description="Each logit is one step of float32 larger.",
    edits=(
        Edit(
            "src/llama-model.cpp",
            "llm->build_logits();",
            """
            if (PLANTED("last-bit") && llm->res->t_logits) {
                llm->res->t_logits = ggml_scale(llm->ctx0, llm->res->t_logits, 1 + 0x1p-23f);
                ggml_build_forward_expand(llm->gf, llm->res->t_logits);
            }""",
            "behind",
        ),
    ),
)


def report(engine: Path, backend: str) -> bool:
    """The models must be in the cache already."""
    seconds = []
    for names in ((), (LAST_BIT.name, *_NOISY[backend])):
        with switched_on(*names):
            started = time.monotonic()
            result = pplreg.check(engine=engine, backend=backend, baselines=shipped("baselines"))
            seconds.append(time.monotonic() - started)
        print(f"{', '.join(names) or 'unchanged'}: {seconds[-1]:.0f} s, {figures.tally(result)}", flush=True)
    print(f"{seconds[1] / seconds[0]:.2f} times the time, target {_MOST_TIMES}")
    all_changed = all(case.verdict is not Verdict.IDENTICAL for case in result.cases)
    return bool(result) and all_changed and seconds[1] <= _MOST_TIMES * seconds[0]
