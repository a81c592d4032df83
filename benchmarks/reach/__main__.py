"""Measures what the zoo's candidates reach, picks the suites from that, and counts what a suite reaches."""

import argparse
import os
import tempfile
import tomllib
from pathlib import Path

from benchmarks.reach import tracing
from benchmarks.reach.candidates import candidates
from benchmarks.reach.known_faults import with_table
from benchmarks.reach.measure import Measured, measure
from benchmarks.reach.pick import pick, suite_text
from pplreg.commands.check import check
from pplreg.inputs.suite import load_suite
from pplreg.report import figures
from pplreg.runner.options import Options
from pplreg.runner.runner import Runner
from pplreg.store.files import shipped

OPS_TARGET = 55
FAMILY_TARGETS = {"default": 95, "full": 110}


def _measure(arguments: argparse.Namespace) -> int:
    engine = tracing.traced_cpu_engine() if arguments.backend == "cpu" else arguments.engine
    cases = [each.case for each in candidates() if any(part in each.id for part in arguments.select or [""])]
    measured = measure(Options.of(engine=engine, backend=arguments.backend), cases)
    measured.save(arguments.output)
    for name, reach in sorted(measured.cases.items()):
        if reach.problem:
            print(f"{name} cannot be picked: {reach.problem}")
    return 0


def _pick(arguments: argparse.Namespace) -> int:
    paths = {name: shipped("data") / f"zoo-{name}.toml" for name in FAMILY_TARGETS}
    kept = {
        name: {case["id"]: case for case in tomllib.loads(path.read_text())["case"]}
        for name, path in paths.items()
    }
    for name, chosen in pick(candidates(), list(map(Measured.load, arguments.measured)), kept).items():
        paths[name].write_text(suite_text(chosen))
        print(f"{paths[name]}: {len(chosen)} cases")
    return 0


def _count(arguments: argparse.Namespace) -> int:
    """Of a real check, with its twins."""
    with tempfile.NamedTemporaryFile() as file:
        tracer = tracing.Tracer(arguments.backend, Path(file.name))
        os.environ.update(tracer.variables)
        with Runner(Options.of(engine=arguments.engine, backend=arguments.backend)) as runner:
            result, build = check(runner, load_suite(arguments.suite)), runner.engines.tested.build
        launched = set(tracer.seen())
    runs = (case.provenance.run for case in result.cases if case.provenance)
    ops = {op.partition("(")[0] for run in runs for op in run.ops.get(arguments.backend, [])}
    print(f"{figures.tally(result)}\n{len(ops)} kinds of op, target {OPS_TARGET}: {' '.join(sorted(ops))}")
    met = len(ops) >= OPS_TARGET
    if arguments.backend == "cuda":
        families = tracing.families(tracing.library_kernels(build))
        reached, target = (
            {families[name] for name in launched & set(families)},
            FAMILY_TARGETS[arguments.suite],
        )
        print(f"{len(launched & set(families))} of {len(families)} kernels")
        print(f"{len(reached)} of {len(set(families.values()))} kernel families, target {target}")
        print(f"not reached: {' '.join(sorted(set(families.values()) - reached))}")
        met &= len(reached) >= target
    return 0 if met else 1


def _docs(_: argparse.Namespace) -> int:
    page = Path(__file__).parents[2] / "docs/known-faults.md"
    page.write_text(with_table(page.read_text(encoding="utf-8")), encoding="utf-8")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s reach --", description=__doc__)
    commands = parser.add_subparsers(required=True)
    measuring = commands.add_parser("measure", help="run every candidate, and save what each reaches")
    measuring.add_argument("output", type=Path)
    measuring.add_argument("-k", dest="select", action="append", help="only those with this in their id")
    picking = commands.add_parser(
        "pick", help="write data/zoo-*.toml from what `measure` saved on each backend"
    )
    picking.add_argument("measured", type=Path, nargs="+")
    commands.add_parser("docs", help="write the table of known faults").set_defaults(action=_docs)
    counting = commands.add_parser("count", help="count the ops and the CUDA kernels that a suite runs")
    counting.add_argument("--suite", choices=FAMILY_TARGETS, default="default")
    for command in (measuring, counting):
        command.add_argument("--backend", choices=("cpu", "cuda"), default="cpu")
        command.add_argument("--engine", help="a CUDA build; by default the bundled engine")
    for command, action in ((measuring, _measure), (picking, _pick), (counting, _count)):
        command.set_defaults(action=action)
    arguments = parser.parse_args()
    return int(arguments.action(arguments))


if __name__ == "__main__":
    raise SystemExit(main())
