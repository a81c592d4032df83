"""Runs a failing draw again, and variations of it, to see which still have its failure."""

import time

from pplreg.commands.explore.bench import Bench
from pplreg.commands.explore.draws import case_of
from pplreg.commands.explore.failures import failures, is_like, origin
from pplreg.commands.verdicts import judged
from pplreg.core.case import Case
from pplreg.core.outcomes import Outcome
from pplreg.inputs.known_faults import KnownFault, explaining
from pplreg.inputs.zoo.space import Choice
from pplreg.report.issue import cause_of
from pplreg.reproducer.folder import Failing
from pplreg.runner.runner import Runner
from pplreg.search import shrinking

_SHRINKING_SECONDS = 60
_TRIES_OF_A_RACE = 3
_STEPS = {"twin": ("parity", "baseline"), "ops": ("ops",), "baseline": ("ops", "baseline")}


class Retrial:
    def __init__(self, runner: Runner, bench: Bench, failure: Outcome) -> None:
        self._runner, self._bench, self.failure = runner, bench, failure
        self._kind = failure.signature and failure.signature.kind
        self._tries = range(_TRIES_OF_A_RACE if self._kind == "variance" else 1)

    def looks_known(self, choice: Choice) -> KnownFault | None:
        """The fault of the registry that would excuse the failure in this case."""
        tested, against, case = self._runner.engines.tested, self._runner.engines.against, case_of(choice)
        fault = case and explaining(case, self.failure, tested.platform, tested.platform_of("cpu"))
        return (
            fault
            if fault and (fault.intermittent or not against or against.backend != tested.backend)
            else None
        )

    def _shows(self, choice: Choice) -> bool:
        """With only the check that saw it."""
        if not (case := case_of(choice)):
            return False
        twin, steps = self.failure.twin, _STEPS.get(self.failure.check, ("rerun",))
        case = case.model_copy(update={"parity": (twin,) if twin else ()})
        fresh = self._kind == "crash"  # a process may die of what an earlier case did to its memory
        runs = (self._bench.examine(case, steps, fresh=fresh) for _ in self._tries)
        return any(
            each.twin == twin and is_like(each, self.failure) for found in runs for each in failures(found)
        )

    def _with_its_twin(self, case: Case) -> Case:
        twins = (*case.parity, *filter(None, [self.failure.twin]))
        return case.model_copy(update={"parity": tuple(dict.fromkeys(twins))})

    def confirmed(self, choice: Choice, name: str = "drawn") -> Failing | None:
        """How it fails in fresh processes."""
        case = case_of(choice, name)
        assert case is not None
        for _ in self._tries:
            findings = self._bench.examine(case := self._with_its_twin(case), confirming=True)
            if alike := [each for each in failures(findings) if is_like(each, self.failure)]:
                own = origin(self.failure), self.failure.twin
                failure = min(alike, key=lambda each: (origin(each), each.twin) != own)
                return Failing(case, failure, judged(self._runner.options, "explore", case, findings))
        return None

    def apart_from_known(self, choice: Choice) -> Choice:
        """A case with a known fault's trigger has another fault too, if it fails without that trigger."""
        if not self.looks_known(choice):
            return choice
        nearby = (shrinking.without(choice, [axis]) for axis in choice if axis != "model")
        return next((each for each in nearby if not self.looks_known(each) and self._shows(each)), choice)

    def while_shrinking(self, start: Choice) -> shrinking.Fails:
        """A new fault's case must not take on a known one's trigger, as it would then fail either way."""
        deadline, tried = time.monotonic() + _SHRINKING_SECONDS, dict[frozenset[object], bool]()
        is_new = not self.looks_known(start)

        def fails(candidate: Choice) -> bool:
            nonlocal is_new
            if (known := self.looks_known(candidate)) and is_new:
                return False
            if (key := frozenset(candidate.items())) not in tried:
                self._runner.progress.tick(f"shrinking, try {len(tried) + 1}: {cause_of(self.failure)}")
                tried[key] = time.monotonic() < deadline and self._shows(candidate)
            is_new |= tried[key] and not known
            return tried[key]

        return fails
