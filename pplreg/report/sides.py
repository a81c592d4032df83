"""The provenance of a run beside that of its baseline."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from pplreg.core.records import EngineInfo, Provenance
from pplreg.core.result import CaseResult, Result
from pplreg.report import figures


class Row(NamedTuple):
    name: str
    now: str
    baseline: str | None  # None where there is no baseline

    @property
    def differs(self) -> bool:
        return self.baseline is not None and self.baseline != self.now


class Op(NamedTuple):
    name: str
    state: str  # "new" or "gone" on this backend since the baseline, or empty


def pairs(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(values.items()))


def _engine(engine: EngineInfo) -> dict[str, str]:
    return {
        "engine": engine.name,
        "version": engine.version or "",
        "commit": (engine.commit or "") + (", with uncommitted edits" if engine.dirty else ""),
        "libraries": engine.libraries,
        "CPU features": " ".join(engine.cpu_features),
    }


def _machine(side: Provenance) -> dict[str, str]:
    return _engine(side.engine) | {"platform": side.platform}


def _run(side: Provenance) -> dict[str, str]:
    run = side.run
    return {
        "backend": run.backend,
        "devices": ", ".join(run.devices),
        "layers offloaded": f"{run.layers_offloaded} of {run.layers}",
        "flash attention": {True: "on", False: "off", None: ""}[run.flash_attn],
        "threads": str(run.threads),
        "variables": pairs(run.env),
        "tensors": figures.tensor_types(dict(sorted(side.tensor_types.items()))),
    }


def _rows(now: dict[str, str], then: dict[str, str] | None) -> tuple[Row, ...]:
    rows = (Row(name, value, then[name] if then else None) for name, value in now.items())
    return tuple(row for row in rows if row.now or row.baseline)


def _of_case(case: CaseResult, facts: Callable[[Provenance], dict[str, str]]) -> tuple[Row, ...]:
    then = case.baseline_provenance
    return _rows(facts(case.provenance), facts(then) if then else None) if case.provenance else ()


def run_rows(case: CaseResult) -> tuple[Row, ...]:
    return _of_case(case, _run)


def engine_rows(result: Result) -> dict[tuple[Row, ...], list[str]]:
    """Each pair of engines once, with the cases that it holds for."""
    tables: dict[tuple[Row, ...], list[str]] = {}
    for case in result.cases:
        if rows := _of_case(case, _machine):
            tables.setdefault(rows, []).append(case.id)
    if not tables and result.engine:
        tables[_rows(_engine(result.engine), _engine(result.against) if result.against else None)] = []
    return tables


def ops_by_backend(case: CaseResult) -> dict[str, list[Op]]:
    now = case.provenance.run.ops if case.provenance else {}
    # Not every run takes a census, and a side without one shows no difference.
    then = (now and case.baseline_provenance and case.baseline_provenance.run.ops) or now

    def ops(mine: list[str], theirs: list[str]) -> list[Op]:
        names = sorted({*mine, *theirs})
        return [Op(op, "gone" if op not in mine else "" if op in theirs else "new") for op in names]

    return {backend: ops(now.get(backend, []), then.get(backend, [])) for backend in now | then}
