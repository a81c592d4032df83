"""Names the op behind a difference, through ggml's evaluation callback."""

import math
from dataclasses import replace

from pplreg.checks import locating, reference
from pplreg.commands.each_case import each_case
from pplreg.commands.gate import Gate
from pplreg.commands.verdicts import judged
from pplreg.core.errors import UsageError
from pplreg.core.findings import Findings, each_finding
from pplreg.core.outcomes import EXCUSED
from pplreg.core.result import FAIL, Result
from pplreg.inputs.suite import Suite
from pplreg.runner.runner import Runner
from pplreg.search.probe import Budget
from pplreg.store import failures

DEFAULT_BUDGET = 90.0
_LARGE_MODEL_BUDGET = 45.0  # its steps are long, and the last one is always finished


def _unexcused(findings: Findings) -> Findings:
    """Whoever names a failing case wants its fault found."""
    return {
        name: [replace(each, standing=None) if each.standing in EXCUSED else each for each in found]
        for name, found in findings.items()
    }


def locate(runner: Runner, suite: Suite, seconds: float | None = None) -> Result:
    if seconds is not None and not 0 < seconds < math.inf:
        raise UsageError(f"--budget is {seconds:g}, but must be a number of seconds over 0")
    runner.options = options = runner.options.model_copy(update={"fail_fast": True})
    recent = failures.recall(suite.name, runner.engines.tested_name)
    gate = Gate(runner, suite, diagnose=False, large_cpu_twins=False, first=recent)
    result = each_case(runner, "locate", suite, gate)
    failing = [case.id for case in result.cases if case.exit_code == FAIL]
    if not failing and len(result.planned) > 1:
        hint = "no case fails, so there is nothing to locate; to hunt a rare fault, name one case with -k"
        return result.model_copy(update={"notes": [*result.notes, hint]})
    if not (searchable := [c.id for c in result.cases if (c.trace or c.log) and c.id in (failing or [c.id])]):
        return result
    trial, findings, used = gate.reopened(searchable[0])
    budget = Budget(
        seconds or (DEFAULT_BUDGET if trial.prepared.model.facts.small else _LARGE_MODEL_BUDGET), used
    )
    runner.progress.step(f"looking inside {trial.prepared.case.id}")
    found = locating.locate(trial, list(each_finding(findings)), budget, True, bool(options.timeout))
    seen = {each.kind for each in each_finding(findings)}
    if news := [each for each in found.findings if each.kind not in seen]:
        findings = {**findings, **reference.hold(trial, {"locate": news})}
    record = judged(
        options, "locate", trial.prepared.case, findings if options.against else _unexcused(findings)
    )
    update = {"cases": [record], "planned": [record.id], "suite_size": None, "op_errors": found.op_errors}
    named = found.culprits or record.culprits or []
    return result.model_copy(update=update | {"culprits": named, "notes": [*result.notes, *found.notes]})
