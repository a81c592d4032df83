"""The wrong op alone: as a program on ggml's API with its real inputs, and as a case of test-backend-ops."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from pplreg.checks.auditing import audit_request
from pplreg.core.audit import THOROUGH
from pplreg.core.capture import Capture
from pplreg.core.errors import PplregError
from pplreg.core.exhibit import Exhibit
from pplreg.core.runs import Job, Role
from pplreg.reproducer import programs
from pplreg.reproducer.scene import BUILDS, Scene

LINE = "op.txt"


def _program(scene: Scene, job: Job, captured: Capture) -> Exhibit | None:
    files = {f"op-{at}.bin": each.data for at, each in enumerate(captured.tensors) if each.data is not None}
    files["op-exact.bin"] = captured.exact.astype(np.float64).tobytes()
    for name, data in files.items():
        (scene.folder / name).write_bytes(data)
    device = "CPU" if job.backend == "cpu" or captured.device_buffer.endswith("_Host") else None
    found = programs.exhibit(
        scene,
        job,
        "The op alone, with its real inputs, against float64",
        "op",
        captured.sound_nmse,
        captured=captured,
        device=device or captured.device_buffer.partition("_")[0],
    )
    for name in () if found else files:
        (scene.folder / name).unlink()
    return found


def _line(captured: Capture) -> str | None:
    """Its format holds one op, and no gap among the sources."""
    node = captured.tensors[captured.output]
    present = [at for at in node.sources if at is not None]
    if len(captured.nodes) > 1 or list(node.sources[: len(present)]) != present:
        return None
    words = [*node.codes, *node.shape, len(node.parameters), *node.parameters, len(present)]
    for source in (captured.tensors[at] for at in present):
        words += [source.codes[1], *source.shape, *source.strides]
    return " ".join([*map(str, words), "-"])


def _test_case(scene: Scene, job: Job, line: str) -> Exhibit | None:
    words = ["test", "--test-file", LINE, *(["-b", "CPU"] if job.backend == "cpu" else [])]
    tools = {
        role: tool for role in scene.roles if (tool := scene.engine(role).build.tool("test-backend-ops"))
    }
    if job.backend == "cpu" and Role.TESTED not in tools:  # its reference is mostly the very same kernel
        return None
    (scene.folder / LINE).write_text(line + "\n")
    runs = {role: scene.run(role, job, [tool, *words]) for role, tool in tools.items()}
    # It may have no --test-file, or stumble over a NaN in a tensor that it did not fill.
    misfired = any(word in ran.output for ran in runs.values() for word in ("Usage:", "[NONE]"))
    if misfired or any((ran.code == 0) == (role is Role.TESTED) for role, ran in runs.items()):
        (scene.folder / LINE).unlink()
        return None
    rows = [
        (
            f"{BUILDS[role]} build",
            "not run: it has no test-backend-ops"
            if role not in runs
            else "fails"
            if runs[role].code
            else "passes",
        )
        for role in scene.roles
    ]
    return Exhibit(
        "As a case of test-backend-ops, with random inputs",
        [*scene.preparation, scene.command(job, "test-backend-ops", *words)],
        rows,
    )


def exhibits(scene: Scene) -> Iterator[Exhibit]:
    ops = tuple({each.op for each in scene.record.culprits or () if each.error is not None})
    for request in reversed(scene.requests) if ops else ():
        captured = None
        with (
            suppress(PplregError),
            closing(scene.trial.executor.process(scene.engine(Role.TESTED), request.job)) as worker,
        ):
            captured = worker.capture(audit_request(request, replace(THOROUGH, ops=ops)))
        if captured and (program := _program(scene, request.job, captured)):
            yield program
            yield from filter(None, [(line := _line(captured)) and _test_case(scene, request.job, line)])
            return
