"""A wrong op, or a fused chain of them, with all that it takes to run it outside its model."""

from dataclasses import dataclass

from pplreg.core.trace import Array


@dataclass(frozen=True)
class Tensor:
    """It refers to others by their index in the capture."""

    name: str
    type: str
    shape: tuple[int, ...]  # in ggml's order, as are the strides
    strides: tuple[int, ...]
    codes: tuple[int, int]  # of its op and its type, in this engine's enums
    op: str | None = None  # as ggml_op_name gives it; None for an input
    parameters: tuple[int, ...] = ()
    sources: tuple[int | None, ...] = ()
    viewed: int | None = None
    offset: int = 0
    data: bytes | None = None
    weights_buffer: str | None = None


@dataclass(frozen=True)
class Capture:
    tensors: list[Tensor]  # each after those that it refers to
    nodes: list[int]  # those that compute, in their order
    output: int
    device_buffer: str
    exact: Array  # the output in float64, with NaN where it is not defined or was not sampled
    sound_nmse: float  # the most that rounding explains
