"""Compares a case with twins that must agree with it. It needs no baseline, so it sees a fault in one."""

from collections.abc import Sequence
from dataclasses import replace

from pplreg.commands import float32
from pplreg.commands.calibration import calibrate
from pplreg.commands.lab import Lab, Subject
from pplreg.core.errors import PplregError
from pplreg.core.records import NoiseFloor, Tolerance
from pplreg.core.result import CaseResult, Comparison, Parity
from pplreg.core.settings import Settings
from pplreg.core.trace import Trace
from pplreg.engine.protocol import Job
from pplreg.engine.runner import Run
from pplreg.inputs.suite import Parity as Twin
from pplreg.judge.compare import OTHER_KERNELS, Policy, compare, scatter_between
from pplreg.judge.floor import widest


class NonfiniteTwin(PplregError):
    """The case is finite, but a path that must agree with it is not."""


def _twin(kind: Twin, job: Job, flash_attn: bool | None) -> tuple[Job, str, str] | None:
    """The twin's job, and what to call the case's side and the twin's; None where there is no such twin."""
    settings = job.settings
    if kind == "cpu" and job.backend != "cpu":
        plain = replace(settings, gpu_layers=Settings.gpu_layers, kv_offload=True, op_offload=True)
        return replace(job, backend="cpu", settings=plain), job.backend, "the CPU"
    if kind == "whole-chunk" and settings.stepwise:
        size = settings.scored_at_once
        side = "token by token" if size == 1 else f"decoding in batches of {size}"
        return replace(job, settings=settings.whole_chunk()), side, "the whole chunk at once"
    if kind == "flash-attn" and flash_attn is not None and not settings.quantized_cache:
        flipped = replace(settings, flash_attn="off" if flash_attn else "on")
        return (
            replace(job, settings=flipped),
            f"flash attention {'on' if flash_attn else 'off'}",
            f"flash attention {flipped.flash_attn}",
        )
    return None


class Twins:
    def __init__(self, lab: Lab, suite_size: int, diagnose: bool) -> None:
        self._lab, self._suite_size, self._diagnose = lab, suite_size, diagnose
        self._traces: dict[tuple[Job, str], Trace] = {}
        self._floors: dict[tuple[Job, str], NoiseFloor] = {}

    def floor(self, subject: Subject, job: Job, trace: Trace, result: CaseResult) -> NoiseFloor:
        """Measured on this engine, at most once."""
        key = (job, subject.identity.tokens)
        if key not in self._floors:
            self._floors[key] = calibrate(self._lab.engine, subject, job, trace, result.warnings)
        return self._floors[key]

    def check(
        self, subject: Subject, run: Run, kinds: Sequence[Twin], known: NoiseFloor | None, result: CaseResult
    ) -> None:
        """`known` is a floor for the case that is already at hand."""
        tokens = subject.identity.tokens
        self._traces[subject.job, tokens] = run.trace
        for kind in kinds:
            if not (found := _twin(kind, subject.job, run.info.flash_attn)):
                continue
            job, own_name, twin_name = found
            if (job, tokens) not in self._traces:
                try:
                    twin_run = self._lab.engine.score(job, subject.tokens, probe_ids=run.trace.top_ids)
                except PplregError:
                    result.evidence.append(f"this happened in the case's twin, with {twin_name}")
                    raise
                self._traces[job, tokens] = twin_run.trace
            twin = self._traces[job, tokens]
            if twin.first_nonfinite():
                raise NonfiniteTwin(f"the same case with {twin_name} gave a NaN or an infinity")
            comparison, floor = self._compare(subject, run.trace, job, twin, known, result)
            parity = Parity(twin=kind, comparison=comparison, trace=twin, floor=floor)
            result.parity.append(parity)
            if comparison.failed:
                result.evidence.append(
                    f"{own_name} disagrees with {twin_name}: {'; '.join(comparison.evidence)}"
                )
                if self._diagnose:
                    self._control(parity, subject, floor, {own_name: run.trace, twin_name: twin})
                    result.evidence.append(f"control: {parity.control}")

    def _policy(self, subject: Subject) -> Policy:
        return Policy(self._suite_size, OTHER_KERNELS, Tolerance(scatter=subject.case.tolerance.scatter))

    def _compare(
        self,
        subject: Subject,
        trace: Trace,
        job: Job,
        twin: Trace,
        known: NoiseFloor | None,
        result: CaseResult,
    ) -> tuple[Comparison, NoiseFloor]:
        # Either side may be the noisier, but the twin's floor is worth measuring only if it could matter.
        floor = known or self.floor(subject, subject.job, trace, result)
        comparison = compare(trace, twin, floor, self._policy(subject), reverse=True)
        if comparison.failed:
            own = self.floor(subject, subject.job, trace, result)
            floor = widest(widest(floor, own), self.floor(subject, job, twin, result))
            comparison = compare(trace, twin, floor, self._policy(subject), reverse=True)
        return comparison, floor

    def _control(self, parity: Parity, subject: Subject, floor: NoiseFloor, sides: dict[str, Trace]) -> None:
        """Hold both sides against float32, which tells a failure of everything from that of one path."""
        own_name, twin_name = sides
        try:
            exact = float32.reference(self._lab, subject, range(len(subject.tokens)), sides[own_name])
        except PplregError as error:
            parity.control = f"there is no float32 reference to tell which side is off: {error}"
            return
        off = {name: scatter_between(trace, exact) for name, trace in sides.items()}
        figures = ", ".join(f"{name} {distance:.2g} nats" for name, distance in off.items())
        if all(compare(trace, exact, floor, self._policy(subject)).failed for trace in sides.values()):
            parity.at_fault, parity.control = (
                "both",
                f"both are off the float32 CPU reference ({figures}), so more than one path is wrong",
            )
        else:
            worse = max(off, key=lambda name: off[name])
            parity.at_fault = "twin" if worse == twin_name else "case"
            parity.control = f"only {worse} is off the float32 CPU reference ({figures})"
