"""What differs between the tested sources and their base, and which of that ran."""

import re
from collections.abc import Collection, Iterable
from typing import Literal

from pydantic import Field

from pplreg.core.records import Record

KernelState = Literal["ran", "not-run", "not-built", "unseen"]
Demand = Literal["none", "some", "all"]  # how much of the changed code must run
_SHORTEST_PART = 4  # a shorter op, such as ADD, must be a whole word of the kernel's name


def is_named_for(kernel: str, word: str) -> bool:
    """As ggml_vec_swiglu_f32 is for the op SWIGLU, and vec_dot_q4_0_q8_0 for the type q4_0."""
    return bool(re.search(rf"(?i)(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])", kernel))


def ops_named_by(kernels: Iterable[str], ops: Collection[str]) -> set[str]:
    """The longest name counts, so a kernel of RMS_NORM is not one of NORM."""

    def names(kernel: str, op: str) -> bool:
        is_part = len(op) >= _SHORTEST_PART and op.replace("_", "") in kernel.upper().replace("_", "")
        return is_part or is_named_for(kernel, op)

    named = ([op for op in ops if names(kernel, op)] for kernel in kernels)
    return {op for some in named for op in some if not any(op != other and op in other for other in some)}


class ChangedKernel(Record):
    """A function or a device kernel, with all its instances of one weight type."""

    name: str
    file: str | None = None
    state: KernelState
    cases: list[str] = Field(default_factory=list)  # that were seen to run it
    missed_lines: list[str] = Field(default_factory=list)  # as FILE:LINE
    instances: int = 1
    instances_run: int = 0
    remark: str | None = None  # why it is not built or was not seen, or what else could test it


class ChangedLine(Record):
    number: int
    text: str
    ran: bool | None = None  # None where it was not traced, or compiles to nothing


class ChangedFile(Record):
    path: str
    lines: list[ChangedLine] = Field(default_factory=list)  # only of kernel code


class Changes(Record):
    base: str
    files: list[ChangedFile] = Field(default_factory=list)
    kernels: list[ChangedKernel] = Field(default_factory=list)
    demand: Demand = "some"
    added_cases: list[str] = Field(default_factory=list)  # of `full`, for code that the suite does not reach
    no_longer_run: list[str] = Field(default_factory=list)  # fusions and GPU kernels that the reference ran
    sanitized: list[str] | None = Field(default_factory=list)  # cases; None where the sanitizer is missing
    seconds: float = 0  # spent on finding all this out

    def in_state(self, *states: KernelState) -> list[ChangedKernel]:
        return [kernel for kernel in self.kernels if kernel.state in states]

    @property
    def none_ran(self) -> bool:
        """What could not be seen may have run, but it does not make up for code that was seen not to."""
        may_have_run = self.in_state("unseen") and not self.in_state("not-run")
        return bool(self.kernels) and not self.in_state("ran") and not may_have_run

    @property
    def all_ran(self) -> bool:
        return all(kernel.state == "ran" and not kernel.missed_lines for kernel in self.kernels)

    @property
    def untested(self) -> bool:
        """Less ran than is demanded."""
        return self.none_ran if self.demand == "some" else self.demand == "all" and not self.all_ran
