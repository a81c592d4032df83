"""The rows of the tables that a reviewer of a pull request reads."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from pplreg.core.changes import is_named_for, ops_named_by
from pplreg.core.result import CaseResult, OpFigures, Result
from pplreg.judge.ops import rms
from pplreg.report import changed_code, figures, overview
from pplreg.report.ops import without_batch

OP_COLUMNS = ("op", "error before", "error now", "cases", "shapes")
MODEL_COLUMNS = ("case", "perplexity", "baseline", "change", "KL (top 5)", "same top", "verdict")
_MOVED = 1.25  # the errors of untouched ops move less, when their inputs round another way
_MOST_SHAPES = 3
_FLOATS = ("f32", "f16", "bf16")
_STATES = {"not-run": "not run", "not-built": "not in this build", "unseen": "not seen"}


def setup(result: Result) -> list[tuple[str, str]]:
    """What ran where."""
    runs = [case.provenance.run for case in result.cases if case.provenance]
    recorded = (case.baseline_provenance.engine for case in result.cases if case.baseline_provenance)
    facts = {
        "tested": result.engine,
        "base": result.against or next(recorded, None),
        "platform": result.platform,
        "GPUs": ", ".join(dict.fromkeys(name for run in runs for name in run.devices)),
        "suite": result.suite + (", shard {}/{}".format(*result.shard) if result.shard else ""),
        "changed files": result.changes and changed_code.listed([each.path for each in result.changes.files]),
    }
    return [(name, str(value)) for name, value in facts.items() if value]


def kernels(result: Result) -> list[tuple[str, str]]:
    ran = result.changes.in_state("ran") if result.changes else []
    return [(each.name, changed_code.extent(each)) for each in ran]


def _is_changed(result: Result, name: str, ops: Collection[str], now: float, before: float | None) -> bool:
    op, _, weights = name.removesuffix(")").partition("(")
    changed = [each.name for each in result.changes.in_state("ran")] if result.changes else []
    # Most kernels end in a float type, so that names a matmul only in a dot product.
    of_the_type = (each for each in changed if weights not in _FLOATS or is_named_for(each, "dot"))
    return (
        op.partition(" ")[0] in ops_named_by(changed, ops)
        or (op.startswith("MUL_MAT") and any(is_named_for(each, weights) for each in of_the_type))
        or any(each.op == op and each.weight_type in (None, weights) for each in result.culprits)
        or (before is not None and " + " not in op and not before / _MOVED <= now <= before * _MOVED)
    )


def changed_ops(result: Result) -> Iterator[list[str]]:
    """Those that a changed kernel is named for, or whose error moved, in the cases with other bits."""
    groups: dict[str, dict[str, list[OpFigures]]] = defaultdict(lambda: defaultdict(list))
    for case in result.cases:
        for group, audited in ((case.audit and case.audit.ops) or {}).items():
            # A longer chain, or one with a matmul, has mostly the error of its other ops.
            if " + " not in group or (group.count(" + ") == 1 and "MUL_MAT" not in group):
                groups[without_batch(group)][case.id].append(audited)
    ops = {op for name in groups for op in re.findall("[A-Z][A-Z0-9_]+", name)}
    for name, by_case in sorted(groups.items()):
        found = [each for some in by_case.values() for each in some]
        paired = [each for each in found if each.before is not None]
        before = rms([each.before or 0 for each in paired]) if paired else None
        if _is_changed(result, name, ops, now := rms([each.error for each in paired or found]), before):
            shapes = sorted({tuple(shape) for each in found for shape in each.shapes}, key=math.prod)
            ends = dict.fromkeys(
                shapes[at * (len(shapes) - 1) // (_MOST_SHAPES - 1)] for at in range(_MOST_SHAPES)
            )
            more = f" and {len(shapes) - len(ends)} more" * (len(shapes) > len(ends))
            told = ", ".join(map(figures.shape, ends)) + more
            yield [name, figures.number(before, ".2g"), figures.number(now, ".2g"), str(len(by_case)), told]


def _divergence(case: CaseResult) -> tuple[float, float] | tuple[None, None]:
    """Over the baseline's five likeliest tokens and all others as one, so the whole KL is no smaller."""
    now, then = case.trace, case.baseline_trace
    if not now or not then or now.nll.shape != then.nll.shape or now.first_nonfinite():
        return None, None
    if now.digests == then.digests:
        return 0, 1
    tops = (np.exp(each.astype(np.float64)) for each in (then.top_logprobs, now.logprobs_at(then)))
    p, q = (np.concatenate([x, np.maximum(1 - x.sum(-1, keepdims=True), 1e-7)], -1) for x in tops)
    terms = p * np.log(p.clip(1e-300) / q.clip(1e-300)) - p + q  # none is negative, however they were rounded
    return float(terms.sum(-1).mean()), float((now.top_ids[..., 0] == then.top_ids[..., 0]).mean())


def model_cells(case: CaseResult) -> list[str]:
    """In the order of MODEL_COLUMNS, between the case and its verdict."""
    kl, same_top = _divergence(case)
    numbers = (figures.number(case.ppl), figures.number(case.baseline_ppl), figures.change(case.change))
    return [*numbers, figures.number(kl, ".2g"), figures.number(same_top, ".1%")]


def untested(result: Result) -> Iterator[tuple[str, str]]:
    """Each thing, with why."""
    if extent := overview.extent(result) or (result.partial and figures.share_run(result)):
        yield "the rest of the suite", extent
    if not result.shard and (left := len(result.planned) - len(result.cases)) > 0 and not result.interrupted:
        yield changed_code.counted(left, "case"), "the run stopped at the first failure"
    for need, count in Counter(case.needs for case in result.cases if case.needs).items():
        yield changed_code.counted(count, "case"), f"for want of {need}"
    if hidden := [case.id for case in result.cases if case.known and case.is_hidden]:
        yield changed_code.listed(hidden), "the reference fails there too"
    for kernel in result.changes.kernels if result.changes else ():
        if kernel.state != "ran":
            yield kernel.name, ": ".join(filter(None, (_STATES[kernel.state], kernel.remark)))
        elif kernel.missed_lines:
            yield changed_code.listed([line.rpartition("/")[2] for line in kernel.missed_lines]), "not run"
    if result.changes and result.changes.no_longer_run:
        yield changed_code.listed(result.changes.no_longer_run, 8), "only the base runs it"
    if result.changes and result.changes.sanitized is None:
        yield "races that did not strike", "no sanitizer is installed"
