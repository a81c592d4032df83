"""A perplexity regression gate for llama.cpp kernels. docs/reference.md describes this API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pplreg.core.errors import CheckFailed, PplregError, UsageError

if TYPE_CHECKING:
    from pplreg.api import (
        cases,
        check,
        compare,
        explore,
        frame,
        ladder,
        load,
        locate,
        raise_for_failure,
        refresh,
        render,
        repro,
        score,
        speed,
        variance,
    )
    from pplreg.core.result import Result, Verdict

__all__ = [
    "CheckFailed",
    "PplregError",
    "Result",
    "UsageError",
    "Verdict",
    "cases",
    "check",
    "compare",
    "explore",
    "frame",
    "ladder",
    "load",
    "locate",
    "raise_for_failure",
    "refresh",
    "render",
    "repro",
    "score",
    "speed",
    "variance",
]


def __getattr__(name: str) -> Any:
    """Import on first use: --help and the engine's child process also import this package."""
    if name not in __all__:
        raise AttributeError(f"module 'pplreg' has no attribute {name!r}")
    home = "pplreg.core.result" if name in ("Result", "Verdict") else "pplreg.api"
    return getattr(import_module(home), name)
