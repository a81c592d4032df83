"""Runs a failing draw again, and variations of it, to see which still show its symptom."""

import time

from pplreg.commands.explore import shrinking
from pplreg.commands.explore.bench import Bench
from pplreg.commands.explore.draws import case_of
from pplreg.commands.explore.symptom import Symptom
from pplreg.commands.workspace import Workspace
from pplreg.core.findings import Findings, Kind
from pplreg.inputs.known_faults import KnownFault, known_faults
from pplreg.inputs.zoo.space import Choice

_SHRINKING_SECONDS = 60
_TRIES_OF_A_RACE = 3
_CHECKS_OF = {Kind.WRONG_OP: "ops", Kind.ERROR_GREW: "ops", Kind.BEYOND_TOLERANCE: "baseline"}


class Retrial:
    def __init__(self, workspace: Workspace, bench: Bench, symptom: Symptom) -> None:
        self._workspace, self._bench, self.symptom = workspace, bench, symptom
        self._tries = range(_TRIES_OF_A_RACE if symptom.kind is Kind.VARIANCE else 1)

    def looks_known(self, choice: Choice) -> KnownFault | None:
        """The known fault that would give this case the symptom."""
        if not (case := case_of(choice)):
            return None
        engine, symptom = self._workspace.engines.tested, self.symptom
        platforms = [engine.platform_of("cpu")] if symptom.twin == "cpu" else []
        if not platforms or symptom.kind is Kind.DISAGREEMENT:  # either side may be at fault
            platforms.append(engine.platform)
        fitting = (
            fault
            for fault in known_faults()
            if any(fault.explains(case, str(symptom), platform) for platform in platforms)
        )
        return next(fitting, None)

    def _shows(self, choice: Choice) -> bool:
        """With only the check that saw it."""
        if not (case := case_of(choice)):
            return False
        twin = self.symptom.twin
        check = "parity" if twin else _CHECKS_OF.get(self.symptom.kind, "rerun")
        case = case.model_copy(update={"parity": (twin,) if twin else ()})
        checks = (check, "baseline") if self._workspace.options.against and twin else (check,)
        fresh = self.symptom.kind is Kind.CRASH  # a process may die of what an earlier case did to its memory
        runs = (self._bench.examine(case, checks, fresh=fresh) for _ in self._tries)
        seen = (each for findings in runs for each in self._bench.symptoms(findings))
        return any(each.twin == twin and each.is_like(self.symptom) for each in seen)

    def confirmed(self, choice: Choice) -> tuple[Symptom, Findings] | None:
        """How it fails in fresh processes."""
        case = case_of(choice)
        assert case is not None
        for _ in self._tries:
            findings = self._bench.examine(case, confirming=True)
            if alike := list(filter(self.symptom.is_like, self._bench.symptoms(findings))):
                return self.symptom if self.symptom in alike else alike[0], findings
        return None

    def apart_from_known(self, choice: Choice) -> Choice:
        """A case with a known fault's trigger has another fault too, if it fails without that trigger."""
        if not self.looks_known(choice):
            return choice
        nearby = (shrinking.without(choice, [axis]) for axis in choice if axis != "model")
        return next((each for each in nearby if not self.looks_known(each) and self._shows(each)), choice)

    def without_steps(self, choice: Choice) -> Choice:
        """llama-perplexity has no steps. Small batches take their place, if the case fails with those too."""
        if "step" not in choice or "cache_op" in choice:
            return choice
        tokens = (1 if choice["step"] == "ramp" else choice["step"]) * choice.get("sequences", 1)
        whole = shrinking.without(choice, ["step"])
        return next(filter(self._shows, ({**whole, "ubatch_size": n * tokens} for n in (1, 2))), choice)

    def while_shrinking(self, start: Choice) -> shrinking.Fails:
        """A new fault's case must not take on a known one's trigger, as it would then fail either way."""
        deadline, tried = time.monotonic() + _SHRINKING_SECONDS, dict[frozenset[object], bool]()
        is_new = not self.looks_known(start)

        def fails(candidate: Choice) -> bool:
            nonlocal is_new
            if (known := self.looks_known(candidate)) and is_new:
                return False
            if (key := frozenset(candidate.items())) not in tried:
                self._workspace.progress.tick(f"shrinking, try {len(tried) + 1}: {self.symptom}")
                tried[key] = time.monotonic() < deadline and self._shows(candidate)
            is_new |= tried[key] and not known
            return tried[key]

        return fails
