"""What the picker and the docs take from the registry of the pinned engine's faults."""

from typing import Any

from pplreg.core.case import Case
from pplreg.inputs.known_faults import KnownFault, known_faults, meets
from pplreg.report.sides import pairs

Keys = dict[str, Any]

CASES: dict[str, Keys] = {fault.name: fault.case for fault in known_faults() if fault.case}
APART = [labels for fault in known_faults() for labels in fault.apart]
_WHERE = {
    "*": "all",
    "cpu-*": "CPU",
    "cpu-*amx*": "AMX",
    "cuda-*": "CUDA",
    "rocm-*": "ROCm",
    "musa-*": "MUSA",
    "metal-*": "Metal",
    "vulkan-*": "Vulkan",
}
_HEAD = "| where | fault | shown by |\n| --- | --- | --- |\n"


def around_faults(case: Case) -> Keys:
    """The keys that keep a case clear of the faults."""
    met = (each for each in known_faults() if meets(case, each.when) and not meets(case, each.needed))
    return {key: value for fault in met for key, value in (fault.around or {}).items()}


def _avoided(fault: KnownFault) -> str:
    return f" The cases that meet it run with `{pairs(fault.ended_by)}`." if fault.ended_by else ""


def with_table(page: str) -> str:
    """The page of the docs, which ends in the table."""
    rows = (
        f"| {fault.where or ', '.join(_WHERE.get(each, each) for each in fault.platforms)} | {fault.about}"
        f"{' It is intermittent.' * fault.intermittent}{_avoided(fault)} | `{fault.command}` |\n"
        for fault in known_faults()
    )
    return page.partition(_HEAD)[0] + _HEAD + "".join(rows)
