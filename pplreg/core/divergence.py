"""How far one model's predictions are from a reference's, in the figures of llama-perplexity."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, ValidationError

from pplreg.core.errors import UsageError
from pplreg.core.records import Record, first_problem

PERCENTILES = {"min": 0, "p001": 0.1, "p01": 1, "median": 50, "p90": 90, "p99": 99, "p999": 99.9, "max": 100}


class Spread(Record):
    """Over the scored tokens."""

    mean: float
    rms: float
    min: float
    p001: float
    p01: float
    median: float
    p90: float
    p99: float
    p999: float
    max: float


class Divergence(Record):
    name: str
    ppl_ratio: float  # its perplexity over the reference's
    kl: Spread  # in nats
    probability_change: Spread  # of the true token
    same_top: float  # the share of tokens whose likeliest successor is the reference's


class DivergenceLimits(Record):
    max_kl: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    max_kl_p99: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    max_ppl_change: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None  # percent, either way
    min_same_top: Annotated[float, Field(ge=0, le=100)] | None = None  # percent

    @staticmethod
    def of(**given: float | None) -> "DivergenceLimits":
        try:
            return DivergenceLimits(**given)
        except ValidationError as error:
            raise UsageError(f"--{first_problem(error).replace('_', '-')}") from error

    def exceeded(self, found: Divergence) -> Iterator[tuple[str, float, float]]:
        """Each limit's name, with the figure and the limit."""
        figures = {
            "max_kl": found.kl.mean,
            "max_kl_p99": found.kl.p99,
            "max_ppl_change": 100 * abs(found.ppl_ratio - 1),
            "min_same_top": 100 * found.same_top,
        }
        for name, limit in self:
            if limit is not None and (
                figures[name] < limit if name.startswith("min") else figures[name] > limit
            ):
                yield name, figures[name], limit
