"""The speed of the tested build beside another's."""

import math
from statistics import median

from pplreg.commands.speed import timing, workloads
from pplreg.core.case import SAMPLE
from pplreg.core.errors import UsageError
from pplreg.core.result import Result
from pplreg.core.speed import Speed
from pplreg.inputs.suite import Suite
from pplreg.judge.speed import ratio
from pplreg.runner.runner import Runner

DEFAULT_DURATION = 60.0


def _speed(task: timing.Task, among: int, max_slowdown: float | None) -> Speed:
    middle, low, high = ratio(task.rounds, among)
    ours, theirs = (median(pair[side] for pairs in task.rounds for pair in pairs) for side in (0, 1))
    return Speed(
        workload=task.prepared.case.id,
        regime=task.regime,
        tokens=task.tokens,
        ratio=middle,
        low=low,
        high=high,
        rounds=len(task.rounds),
        tokens_per_second=task.tokens * task.calls / ours,
        against_tokens_per_second=task.tokens * task.calls / theirs,
        least=None if max_slowdown is None else 1 / (1 + max_slowdown / 100),
    )


def speed(runner: Runner, suite: Suite | None, duration: float | None, max_slowdown: float | None) -> Result:
    """`suite` holds the user's model, if one is named."""
    if duration is not None and not 0 < duration < math.inf:
        raise UsageError(f"--duration is {duration:g}, but must be a number of seconds over 0")
    if max_slowdown is not None and not 0 <= max_slowdown < math.inf:
        raise UsageError(f"--max-slowdown is {max_slowdown:g}, but must be a percentage from 0 up")
    if not runner.options.against:
        raise UsageError(
            "speed compares two builds. Name the other with --against, as a git ref or a folder."
        )
    runner.engines.timed = True
    tested, against = runner.engines.tested, runner.engines.against
    assert against is not None
    runner.confirm_backend()
    if tested.backend != against.backend:
        runner.note(f"the engine runs on {tested.backend}, and the other on {against.backend}")
    if suite:  # the text does not matter to the time, so none is fetched
        (case,) = runner.options.cases(suite)
        work: list[workloads.Workload] = [(case.model_copy(update={"corpus": SAMPLE}), workloads.REGIMES)]
    else:
        work = workloads.chosen(runner)
    tasks = [
        timing.Task(runner.prepare(case), regime, workloads.tokens_of(case, regime))
        for case, regimes in work
        for regime in regimes
    ]
    timing.measure(runner, tasks, duration or DEFAULT_DURATION)
    return Result(
        command="speed",
        suite=suite.name if suite else "generated layers",
        platform=tested.platform,
        engine=tested.info,
        against=against.info,
        notes=runner.notes,
        speeds=[_speed(task, len(tasks), max_slowdown) for task in tasks],
    )
