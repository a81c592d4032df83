"""The cases of a suite, and what each is there for."""

from collections.abc import Sequence

from rich.console import Console

from pplreg.core.case import Case
from pplreg.core.records import Identity
from pplreg.report import terminal


def _what_runs(case: Case) -> str:
    given = {"quantize": case.quantize, "lora": case.lora, **Identity.settings_of(case.settings), **case.env}
    return " ".join([case.model, *(f"{name}={value}" for name, value in given.items() if value is not None)])


def show(cases: Sequence[Case], console: Console) -> None:
    """A line for each, so that it can be searched. A case that names no purpose shows its settings."""
    width = max(len(case.id) for case in cases)
    for case in cases:
        remarks = [case.requires and f"needs {case.requires}", case.known and f"known failure: {case.known}"]
        told = "".join(f" ({remark})" for remark in remarks if remark)
        terminal.line(console, f"{case.id:{width}}  {case.purpose or _what_runs(case)}{told}")
