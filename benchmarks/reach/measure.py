"""Runs each candidate once, and notes the ops and the code that it reaches."""

import gzip
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from benchmarks.reach import tracing
from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.engine.machine import usable_cpus
from pplreg.runner.options import Options
from pplreg.runner.runner import Runner


class Reach(BaseModel):
    ops: list[str] = []
    code: list[str] = []  # basic blocks on the CPU, and kernels on CUDA
    work: int = 0
    problem: str | None = None


class Measured(BaseModel):
    backend: str
    cases: dict[str, Reach]
    families: dict[str, str] = {}  # of each CUDA kernel

    def save(self, path: Path) -> None:
        path.write_bytes(gzip.compress(self.model_dump_json().encode(), 6))

    @staticmethod
    def load(path: Path) -> "Measured":
        return Measured.model_validate_json(gzip.decompress(path.read_bytes()))


def _measure_some(options: Options, cases: Sequence[Case]) -> dict[str, Reach]:
    reached = {}
    with Runner(options) as runner, tempfile.NamedTemporaryFile() as file:
        engine, worker = runner.engines.tested, None
        tracer = tracing.Tracer(engine.backend, Path(file.name))
        for case in filter(runner.can_run, cases):
            try:
                prepared = runner.prepare(case)
                env = (*tracer.variables.items(), *prepared.job.env)
                if not (worker and worker.alive and worker.env == env):
                    if worker:
                        worker.close()
                    worker = engine.worker(engine.backend == "cpu", env)
                tracer.clear()
                run = worker.run(replace(prepared.request(), census=True))
            except PplregError as error:
                reached[case.id] = Reach(problem=" ".join((str(error), *getattr(error, "log", ())[-2:])))
                continue
            ops = sorted({op.partition("(")[0] for op in run.info.ops.get(engine.backend, [])})
            problem = "its logits are not finite" if run.trace.first_nonfinite() else None
            reached[case.id] = Reach(
                ops=ops, code=tracer.seen(), work=prepared.work(case.settings), problem=problem
            )
    return reached


def measure(options: Options, cases: Sequence[Case]) -> Measured:
    count = min(usable_cpus(), options.jobs or 8)
    small, large = ([case for case in cases if bool(case.gpu_memory) == big] for big in (False, True))
    shares = [large, *(small[at::count] for at in range(count))]  # two large ones may not fit together
    with ProcessPoolExecutor(count + bool(large)) as processes:
        parts = processes.map(partial(_measure_some, options), shares)
        reached = {name: reach for part in parts for name, reach in part.items()}
    with Runner(options) as runner:
        engine = runner.engines.tested
        if engine.backend == "cpu":
            return Measured(backend="cpu", cases=reached)
        own = tracing.library_kernels(engine.build)
    for reach in reached.values():
        reach.code = [kernel for kernel in reach.code if kernel in own]
    launched = {kernel for reach in reached.values() for kernel in reach.code}
    return Measured(backend=engine.backend, cases=reached, families=tracing.families(launched))
