"""How a drawn case fails, in terms that hold while it is shrunk."""

import re
from dataclasses import dataclass

from pplreg.core.case import TwinKind
from pplreg.core.findings import Finding, Findings, Interrupted, Kind
from pplreg.report.ops import culprits_of

# Noise alone is left out: a model of odd sizes may simply be chaotic.
_TELLING = (Kind.CRASH, Kind.HANG, Kind.NONFINITE, Kind.VARIANCE, Kind.WRONG_OP, Kind.ERROR_GREW)
_IN_THE_LOGITS = (Kind.BEYOND_TOLERANCE, Kind.DISAGREEMENT)
_IN_A_BACKEND = "ggml/src/ggml-"  # part of a source file's path
_WORDS = {
    Kind.HANG: "the engine hangs",
    Kind.NONFINITE: "the logits hold a NaN or an infinity",
    Kind.VARIANCE: "a rerun gives other bits",
    Kind.BEYOND_TOLERANCE: "the logits differ from the other build's",
}


@dataclass(frozen=True)
class Symptom:
    kind: Kind
    detail: str = ""  # the wrong op, or the engine's last words
    twin: TwinKind | None = None

    def __str__(self) -> str:
        if self.kind is Kind.CRASH:
            return f"the engine aborts: {self.detail}"
        if self.kind is Kind.DISAGREEMENT:
            return f"it disagrees with its {self.twin} twin"
        return _WORDS.get(self.kind, f"{self.detail} is wrong")

    @property
    def _may_be_damaged_memory(self) -> bool:
        wordless = self.kind is Kind.CRASH and self.detail.startswith("died of")
        return wordless or self.kind in (Kind.NONFINITE, Kind.VARIANCE)

    def is_like(self, other: "Symptom") -> bool:
        """Damaged memory shows in another way from one process to the next."""
        same = (self.kind, self.detail) == (other.kind, other.detail)
        return same or (self._may_be_damaged_memory and other._may_be_damaged_memory)


def _last_words(finding: Interrupted) -> str:
    found = (re.search(r"([\w.-]+\.(?:c|cpp|cu|cuh|h|m)):\d+: (.*)", line) for line in finding.failure.log)
    told = next((f"{each[1]}: {each[2]}" for each in found if each), finding.failure.cause)
    return re.sub(r"\(.*?-\d+.*?\)|\b\d{2,}\b", "N", told) if "ASSERT" not in told else told


def _symptom(finding: Finding) -> Symptom:
    twin = finding.twin.kind if finding.twin else None
    if isinstance(finding, Interrupted) and finding.kind is Kind.CRASH:
        return Symptom(finding.kind, _last_words(finding), twin)
    return Symptom(finding.kind, next((culprit.op for culprit in culprits_of([finding])), ""), twin)


def is_refusal(finding: Finding) -> bool:
    """An architecture states what it needs of a model's sizes in assertions, before any kernel runs."""
    if not isinstance(finding, Interrupted) or finding.kind is Kind.HANG:
        return False
    asserted = any("GGML_ASSERT" in line and _IN_A_BACKEND not in line for line in finding.failure.log)
    return finding.kind is Kind.ERROR or (asserted and finding.failure.chunks is None)


def symptoms(findings: Findings, compared: bool) -> list[Symptom]:
    """The most telling first. Where it was `compared` with another build, what that has too is left out."""
    order = (*_TELLING, *_IN_THE_LOGITS)
    failed = [each for found in findings.values() for each in found if each.kind in order and not each.older]
    if not compared:  # or else the other build has run it
        failed = [each for each in failed if not is_refusal(each)]
    return [_symptom(each) for each in sorted(failed, key=lambda each: order.index(each.kind))]
