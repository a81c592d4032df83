"""The speed of the tested build beside another's."""

import math
from collections.abc import Sequence
from statistics import median

from pplreg.commands.speed import timing, workloads
from pplreg.core.case import SAMPLE
from pplreg.core.errors import UsageError
from pplreg.core.result import UNMEASURED, Result, exit_code
from pplreg.core.settings import MAX_CONTEXT
from pplreg.core.speed import Speed
from pplreg.inputs.suite import Suite
from pplreg.judge.speed import ratio
from pplreg.runner.runner import Runner

DEFAULT_DURATION = 60.0
_LOOKS = 5  # a row may be settled after any round, so that takes more certainty than its interval has


def _seconds(task: timing.Task, side: int) -> float:
    """Of one call."""
    return median(pair[side] for pairs in task.rounds for pair in pairs) / task.calls


def _speed(
    task: timing.Task, tasks: Sequence[timing.Task], max_slowdown: float | None, looks: int = 1
) -> Speed:
    middle, low, high = ratio(task.rounds, looks * len(tasks))
    same = (task.prepared, task.regime, task.depth, None)
    whole = next(each for each in tasks if (each.prepared, each.regime, each.depth, each.op) == same)
    return Speed(
        workload=task.prepared.case.id,
        regime=task.regime,
        tokens=task.tokens,
        ratio=middle,
        low=low,
        high=high,
        rounds=len(task.rounds),
        tokens_per_second=task.tokens / _seconds(task, 0),
        against_tokens_per_second=task.tokens / _seconds(task, 1),
        least=None if max_slowdown is None or task.op else 1 / (1 + max_slowdown / 100),
        depth=task.depth or None,
        op=task.op,
        share=_seconds(task, 0) / _seconds(whole, 0) if task.op else None,
    )


def _tasks(runner: Runner, work: workloads.Workload, depths: Sequence[int]) -> list[timing.Task]:
    prepared = runner.prepare(work.case)
    if (longest := prepared.model.facts.longest_context) and work.case.settings.ctx_size + max(
        depths
    ) > longest:
        raise UsageError(f"the model has {longest} positions, which -c and -d together exceed. Lower one.")
    return [
        timing.Task(prepared, regime, workloads.tokens_of(work.case, regime), depth, op)
        for depth in depths
        for op in (None, *workloads.ops_to_time(runner, prepared, work.kernels))
        for regime in work.regimes
    ]


def speed(
    runner: Runner,
    suite: Suite | None,
    duration: float | None,
    max_slowdown: float | None,
    depths: Sequence[int] | None = None,
) -> Result:
    """`suite` holds the user's model, if one is named."""
    if not all(0 <= depth <= MAX_CONTEXT // 2 for depth in depths or ()):
        raise UsageError(f"a depth must be from 0 to {MAX_CONTEXT // 2} tokens")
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
        work = [workloads.Workload(case.model_copy(update={"corpus": SAMPLE}))]
    else:
        work = workloads.chosen(runner)
    tasks = [task for each in work for task in _tasks(runner, each, sorted(set(depths or [0])))]

    def is_settled(task: timing.Task) -> bool:
        """With a limit, the time goes to the rows that may still lie on either side of it."""
        return max_slowdown is not None and exit_code(_speed(task, tasks, max_slowdown, _LOOKS)) != UNMEASURED

    timing.measure(runner, tasks, duration or DEFAULT_DURATION, is_settled)
    flags = {"--duration": duration, "--max-slowdown": max_slowdown, "-d": ",".join(map(str, depths or ()))}
    words = [
        str(word).removesuffix(".0") for pair in flags.items() if pair[1] not in (None, "") for word in pair
    ]
    return Result(
        command="speed",
        suite=suite.name if suite else "generated layers",
        **runner.described(),
        notes=runner.notes,
        repeat=[runner.options.whole_command("speed", *words)],
        speeds=[_speed(task, tasks, max_slowdown) for task in tasks],
    )
