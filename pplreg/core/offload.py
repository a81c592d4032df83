"""What a run's census of ops says about its use of the GPU."""

from pplreg.core.runs import RunInfo


def _work(op: str) -> str | None:
    if op.startswith(("MUL_MAT(", "MUL_MAT_ID(")):  # with weights
        return "matmuls"
    return "attention" if op.startswith("FLASH_ATTN_EXT") or op == "MUL_MAT" else None


def left_on_cpu(run: RunInfo) -> list[str]:
    """Which of "matmuls" and "attention" the GPU did none of."""
    if run.backend == "cpu":
        return []
    on_cpu, on_gpu = ({_work(op) for op in run.ops.get(backend, [])} for backend in ("cpu", run.backend))
    return [work for work in ("matmuls", "attention") if work in on_cpu - on_gpu]


def heavy_ops_on_cpu(run: RunInfo) -> list[str]:
    """The matmuls and attention that ran on the CPU although every layer is offloaded."""
    offloaded = run.backend != "cpu" and run.layers_offloaded == run.layers
    return [op for op in run.ops.get("cpu", []) if offloaded and _work(op)]


def newly_on_cpu(before: RunInfo, now: RunInfo) -> list[str]:
    """Ops that ran only on the GPU before, and now run on the CPU."""
    if now.backend == "cpu" or before.backend != now.backend:
        return []
    was_offloaded = set(before.ops.get(before.backend, [])) - set(before.ops.get("cpu", []))
    return sorted(was_offloaded & set(now.ops.get("cpu", [])))
