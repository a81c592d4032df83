"""The gate: score each case, rerun it, and judge it against its reference and its twins."""

from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from pplreg.commands import float32, references
from pplreg.commands.calibration import FloorTooHigh
from pplreg.commands.each_case import each_case
from pplreg.commands.lab import Lab, Subject, record_failure, record_trace
from pplreg.commands.parity import NonfiniteTwin, Twins
from pplreg.commands.references import Finder, Reference
from pplreg.commands.rerunning import rerun
from pplreg.core.errors import PplregError
from pplreg.core.records import NoiseFloor
from pplreg.core.result import CaseResult, Result, Verdict, WorstToken
from pplreg.engine.runner import Run
from pplreg.inputs.models import short_name
from pplreg.inputs.suite import Case, Parity, Suite
from pplreg.judge import coverage
from pplreg.judge.compare import OTHER_MACHINE, Policy, compare, worst_chunks
from pplreg.judge.differences import differences
from pplreg.judge.floor import widest
from pplreg.store.baselines import Baseline
from pplreg.store.files import cache_dir, key_of, write_together

_WORST_TOKENS, _TOKENS_BEFORE = 5, 12


@dataclass
class Checker:
    lab: Lab
    suite: Suite
    find_reference: Finder
    diagnose: bool = True  # consult float32 about failures
    reruns: bool = True  # only a benchmark of faults that are known to repeat leaves them out

    def __post_init__(self) -> None:
        self._twins = Twins(self.lab, len(self.suite.cases), self.diagnose)

    def __call__(self, case: Case, result: CaseResult) -> None:
        try:
            self._check(self.lab.prepare(case), result)
        except (FloorTooHigh, NonfiniteTwin) as finding:
            result.evidence.append(str(finding))
            if result.verdict is not Verdict.REGRESSED:
                result.verdict = (
                    Verdict.NONFINITE if isinstance(finding, NonfiniteTwin) else Verdict.INCONSISTENT
                )
            result.floor = None
        except PplregError as error:
            record_failure(result, error)
        result.next_command = self._next_command(result)

    def _check(self, subject: Subject, result: CaseResult) -> None:
        lab = self.lab
        try:
            reference = self.find_reference(subject)
        except PplregError as error:  # a crash or a race still outranks this
            reference = Reference(problem=str(error), broken=True)
        baseline = reference.baseline
        expected = baseline.trace if baseline else None
        run = lab.engine.score(
            subject.job, subject.tokens, probe_ids=expected.top_ids if expected else None, census=True
        )
        provenance = lab.record_run(result, lab.engine, subject, run)
        result.traits = coverage.traits_of(short_name(subject.case.model), subject.job.settings, provenance)
        result.baseline_provenance = baseline.provenance if baseline else None
        result.baseline_tokens_per_second = reference.tokens_per_second
        record_trace(result, run.trace, expected)
        if self.reruns and not result.verdict:
            rerun(lab, subject, run.trace, expected, result)
        if result.verdict:
            return
        if baseline:
            self._judge(subject, run, baseline, reference.foreign, result)
        if lab.options.calibrate:
            unchanged = baseline and result.verdict is Verdict.IDENTICAL and not reference.foreign
            result.floor = result.baseline_floor if unchanged else self._floor(subject, run, result)
        twins = get_args(Parity) if reference.excused else subject.case.parity
        self._twins.check(subject, run, twins, result.floor or result.baseline_floor, result)
        self._conclude(reference, result)

    def _floor(self, subject: Subject, run: Run, result: CaseResult) -> NoiseFloor:
        return self._twins.floor(subject, subject.job, run.trace, result)

    def _judge(
        self, subject: Subject, run: Run, baseline: Baseline, foreign: bool, result: CaseResult
    ) -> None:
        trace, floor = run.trace, baseline.floor
        policy = Policy(len(self.suite.cases), OTHER_MACHINE if foreign else 1, subject.case.tolerance)
        comparison = compare(baseline.trace, trace, floor, policy)
        if foreign and comparison.failed:  # this machine may simply be the noisier
            floor = widest(floor, self._floor(subject, run, result))
            comparison = compare(baseline.trace, trace, floor, policy)
        result.comparison, result.baseline_floor = comparison, floor
        result.evidence += comparison.evidence
        if trace.digests == baseline.trace.digests:
            result.verdict = Verdict.IDENTICAL
            return
        change = differences(baseline.trace, trace)
        result.worst_tokens = self._worst_tokens(subject, run, baseline)
        result.verdict = (
            Verdict.REGRESSED if comparison.failed or self.lab.options.exact else Verdict.EQUIVALENT
        )
        if result.verdict is Verdict.EQUIVALENT:
            return
        if not comparison.failed:
            result.evidence.insert(
                0, "--exact demands the same bits, and these differ, though only as rounding does"
            )
        result.evidence.append(worst_chunks(change))
        if comparison.failed and self.diagnose:
            worst = int(change.distance.mean(axis=1).argmax())
            result.evidence.append(float32.direction(self.lab, subject, baseline.trace, trace, worst))
        then, now = baseline.provenance.run, run.info
        for name, old, new in (("variables", then.env, now.env), ("threads", then.threads, now.threads)):
            if old != new and (name == "variables" or not comparison.failed):
                result.warnings.append(f"the baseline ran with other {name}: {old}, against {new} now")

    def _worst_tokens(self, subject: Subject, run: Run, baseline: Baseline) -> list[WorstToken]:
        distance, first = differences(baseline.trace, run.trace).distance, run.trace.first_position
        worst = [
            divmod(int(at), distance.shape[1]) for at in np.argsort(-distance, axis=None)[:_WORST_TOKENS]
        ]
        spans = [
            subject.tokens[chunk, : first + index + 2][-_TOKENS_BEFORE - 1 :].tolist()
            for chunk, index in worst
        ]
        texts = self.lab.engine.spell(
            subject.model.path, [part for span in spans for part in (span[:-1], span[-1:])]
        )
        return [
            WorstToken(
                chunk=chunk + 1,
                position=first + index,
                before=before,
                token=token,
                nll=float(run.trace.nll[chunk, index]),
                baseline_nll=float(baseline.trace.nll[chunk, index]),
                distance=float(distance[chunk, index]),
            )
            for (chunk, index), before, token in zip(worst, texts[::2], texts[1::2], strict=True)
        ]

    def _conclude(self, reference: Reference, result: CaseResult) -> None:
        if result.baseline_provenance and result.provenance and not reference.foreign:
            result.fallbacks = coverage.newly_on_cpu(result.baseline_provenance, result.provenance)
        if result.fallbacks:
            result.warnings.append(
                f"{', '.join(result.fallbacks)} newly ran on the CPU, so that GPU kernel went untested"
            )
        if reference.problem:
            result.evidence.append(reference.problem)
        if result.verdict is Verdict.REGRESSED:
            return
        if any(parity.comparison.failed for parity in result.parity):
            result.verdict = Verdict.INCONSISTENT
            passed = result.comparison.evidence if result.comparison else []
            result.evidence = [
                f"against its baseline, {line}" if line in passed else line for line in result.evidence
            ]
        elif reference.excused:
            result.verdict = Verdict.EQUIVALENT if result.parity else Verdict.SKIPPED
            twins = "".join(f", and its {parity.twin} twin agrees" for parity in result.parity)
            result.evidence[-1] += f", so it got only the checks that need no baseline: a rerun agrees{twins}"
        elif reference.problem:
            result.verdict = Verdict.ERROR if reference.broken else Verdict.INCOMPARABLE
        elif result.fallbacks and self.lab.options.strict:
            result.verdict = Verdict.ERROR
            result.evidence.append("--strict forbids that fallback. If it is meant, run `pplreg refresh`.")

    def _next_command(self, result: CaseResult) -> str | None:
        options = self.lab.options
        if result.verdict is Verdict.INCOMPARABLE and not options.against:
            return options.command("refresh", result.id)
        return options.command("locate", result.id) if result.exit_code == 1 else None


def default_finder(lab: Lab, suite: Suite) -> Finder:
    return references.second_engine(lab) if lab.options.against else references.stored(lab, suite)


def _failures_file(lab: Lab, suite: Suite) -> Path:
    return cache_dir("failures") / f"{key_of(Path.cwd(), suite.name, lab.engine_name)}.txt"


def recent_failures(lab: Lab, suite: Suite) -> list[str]:
    """Only a hint of which cases to try first."""
    path = _failures_file(lab, suite)
    return path.read_text(errors="replace").splitlines() if path.exists() else []


def check(lab: Lab, suite: Suite) -> Result:
    result = each_case(lab, "check", suite, Checker(lab, suite, default_finder(lab, suite)))
    if shared := coverage.what_failures_share(result.cases):
        result.notes.append(shared)
    if failed := [case.id for case in result.cases if case.exit_code == 1]:
        write_together({_failures_file(lab, suite): "\n".join(failed).encode()})
    return result
