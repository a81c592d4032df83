"""What the page's charts show. Each is None where the result holds nothing to draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pplreg.core.records import NoiseFloor
from pplreg.core.result import CaseResult, Comparison, OpError, Parity, Rung
from pplreg.core.trace import Array, Trace
from pplreg.report import changes, figures
from pplreg.report.comparisons import percent
from pplreg.report.plot import Axis, Plot, linear_axis, log_axis

_MOST_BARS, _MOST_POINTS = 150, 110
_LARGEST = 1e30  # a collapsed model's perplexity can be near the end of a float's range
_HEAT_STEPS = (1, 10, 100, 1000)  # times rounding


def _groups(count: int, most: int) -> list[Array]:
    """Neighbours share a mark where there are more of them than a chart can show."""
    return np.array_split(np.arange(count), min(count, most))


def _chunk_axis(count: int) -> Axis:
    return linear_axis("chunk", 0.5, count + 0.5, "{:,.0f}".format, least_step=1)


def _shade_gaps(plot: Plot, places: Array, values: Array) -> None:
    bad = (group for group in _groups(len(values), _MOST_BARS) if not np.isfinite(values[group]).all())
    spans = ((places[group[0]] - 0.5, places[group[-1]] + 0.5, plot.up.low, plot.up.high) for group in bad)
    plot.boxes("gap", "not finite", spans)


def _chunk_changes(case: CaseResult) -> Plot:
    values = 100 * changes.by_chunk(case).clip(max=_LARGEST)
    limit = min(case.comparison.chunk_limit, 50) if case.comparison else 0
    low, high = 100 * math.expm1(-limit), 100 * math.expm1(limit)
    least, most = np.nanmin([low, *values]), np.nanmax([high, *values])
    margin = 0.12 * (most - least) or 1
    up = linear_axis(
        "change in perplexity", least - margin, most + margin, lambda v: f"{v:+g}%" if v else "0"
    )
    plot = Plot("Change by chunk", _chunk_axis(len(values)), up)
    if limit:
        plot.boxes("band", f"tolerance, ±{percent(limit, False)}", [(0, len(values) + 1, low, high)])
    plot.rule("zero", "", 0)
    bars: dict[bool, list[tuple[float, float, float, float]]] = {False: [], True: []}
    half = 0.12 if len(values) < 3 else 0.3
    for group in _groups(len(values), _MOST_BARS):
        least, most = np.nanmin([0, *values[group]]), np.nanmax([0, *values[group]])
        outside = bool(limit and (least < low or most > high))
        if np.isfinite(values[group]).any():
            bars[outside].append((group[0] + 1 - half, group[-1] + 1 + half, least, most))
    plot.boxes("bar", "within" if limit else "", bars[False])
    plot.boxes("over", "beyond", bars[True])
    _shade_gaps(plot, np.arange(1, len(values) + 1), values)
    if len(values) > _MOST_BARS:
        plot.caption = "A bar spans the extremes of neighbouring chunks. "
    if bars[True] and case.baseline_floor and case.baseline_floor.heavy_tails:
        plot.caption += "The verdict discounts tokens that may have gone to another expert; the bars do not."
    return plot


def _chunk_perplexities(case: CaseResult) -> Plot:
    values = np.array([chunk.ppl for chunk in case.chunks], np.float64).clip(max=_LARGEST)
    up = linear_axis("perplexity", 0, 1.1 * np.nanmax([1, *values]))
    plot = Plot("Perplexity by chunk", _chunk_axis(len(values)), up)
    groups = (group for group in _groups(len(values), _MOST_BARS) if np.isfinite(values[group]).all())
    bars = ((g[0] + 0.7, g[-1] + 1.3, 0, math.exp(np.log(values[g]).mean())) for g in groups)
    plot.boxes("bar", "", bars)
    if case.ppl:
        plot.rule("floor", f"all chunks, {figures.number(case.ppl)}", case.ppl)
    _shade_gaps(plot, np.arange(1, len(values) + 1), values)
    plot.caption = "A bar joins neighbouring chunks." if len(values) > _MOST_BARS else ""
    return plot


def by_chunk(case: CaseResult) -> Plot | None:
    if not any(chunk.baseline_ppl for chunk in case.chunks):
        return _chunk_perplexities(case) if len(case.chunks) > 1 else None
    return _chunk_changes(case) if changes.by_chunk(case).any() else None


def _distances(title: str, reference: Trace | None, trace: Trace | None, levels: list[float]) -> Plot | None:
    change = changes.by_token(reference, trace)
    if change is None or not (np.isfinite(change.distance) & (change.distance > 0)).any():
        return None
    means, peaks = change.distance.mean(axis=0), change.distance.max(axis=0)
    positions = change.first_position + np.arange(means.size)
    groups = _groups(means.size, _MOST_POINTS)
    mean_line = [(positions[group].mean(), means[group].mean()) for group in groups]
    peak_line = [(positions[group].mean(), peaks[group].max()) for group in groups]
    largest = change.distance[np.isfinite(change.distance)].max()
    across = linear_axis("position in the context", positions[0] - 0.5, positions[-1] + 0.5, least_step=1)
    plot = Plot(title, across, log_axis("distance, nats", [largest, *levels, *(y for _, y in mean_line)]))
    if peak_line != mean_line:
        plot.line("peak", "worst token", peak_line)
    plot.line("mean", "mean", mean_line)
    _shade_gaps(plot, positions, means)
    if any(y == 0 for _, y in mean_line):
        plot.caption = "Where nothing changed, the line lies on the bottom edge."
    return plot


def _against_floor(
    title: str,
    reference: Trace | None,
    trace: Trace | None,
    floor: NoiseFloor | None,
    comparison: Comparison | None,
) -> Plot | None:
    if floor is None:
        return _distances(title, reference, trace, [])
    measures = comparison.measures if comparison else []
    limits = [floor.scatter * measure.limit for measure in measures if measure.name == "scatter"]
    if plot := _distances(title, reference, trace, [floor.scatter, *limits]):
        plot.rule("floor", f"noise floor, {floor.scatter:.2g}", floor.scatter)
        for limit in limits:
            plot.rule("limit", "limit of the overall mean", limit)
    return plot


def by_position(case: CaseResult) -> Plot | None:
    return _against_floor(
        "Error by position", case.baseline_trace, case.trace, case.baseline_floor, case.comparison
    )


def from_twin(case: CaseResult, parity: Parity) -> Plot | None:
    title = f"Distance from its {parity.twin} twin"
    return _against_floor(title, case.trace, parity.trace, parity.floor, parity.comparison)


def odd_pass(case: CaseResult) -> Plot | None:
    """Passes with other threads may differ by design, so they are left out."""
    outcomes = case.reruns.outcomes if case.reruns else []
    plots = (
        _distances("An odd pass against the usual one", case.trace, outcome.trace, [])
        for outcome in outcomes
        if outcome.threads == outcomes[0].threads
    )
    return next(filter(None, plots), None)


def quality_by_size(rungs: Sequence[Rung]) -> Plot | None:
    sound = [rung for rung in rungs if rung.rank and rung.file_bytes]
    points = [
        (r.file_bytes or 0, r.kl_divergence, r.type) for r in sound if r.kl_divergence and not r.reference
    ]
    if not points:
        return None
    largest = max(rung.file_bytes or 0 for rung in sound)
    across = linear_axis(
        "file size", 0, 1.15 * largest, lambda size: figures.size(int(size)) if size else "0"
    )
    up = log_axis("KL divergence from the reference, nats", (divergence for _, divergence, _ in points))
    plot = Plot("Quality against size", across, up, width=1040, height=340)
    frontier: list[tuple[float, float]] = []
    for size, divergence, _ in sorted(points):
        if not frontier or divergence < frontier[-1][1]:
            frontier.append((size, divergence))
    plot.line("peak", "the best for their size", frontier if len(frontier) > 1 else [])
    for size, divergence, name in sorted(points, key=lambda point: -point[1]):
        plot.dot(size, divergence, name)
    plot.caption = "Lower and further left is better."
    if exact := [rung for rung in sound if rung.reference or not rung.kl_divergence]:
        plot.caption += " Rungs on the bottom edge have no divergence."
    for rung in exact:
        plot.dot(rung.file_bytes or 0, 0, f"{rung.type} (reference)" if rung.reference else rung.type)
    return plot


@dataclass(frozen=True)
class HeatMap:
    layers: list[int | None]
    ops: dict[str, dict[int | None, OpError]]  # the worst first

    @staticmethod
    def heat(error: OpError) -> int:
        """0 where rounding explains the error. A NaN is the hottest."""
        return sum(not error.times_rounding <= step for step in _HEAT_STEPS)


def by_layer_and_op(errors: Sequence[OpError]) -> HeatMap | None:
    ops: dict[str, dict[int | None, OpError]] = {}
    for error in sorted(errors, key=lambda error: (-HeatMap.heat(error), -error.times_rounding)):
        ops.setdefault(error.op, {})[error.layer] = error
    layers = sorted({error.layer for error in errors}, key=lambda layer: (layer is None, layer))
    return HeatMap(layers, ops) if errors else None
