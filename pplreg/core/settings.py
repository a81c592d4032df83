"""The settings that choose a kernel path, and how they cut a text into engine calls."""

from dataclasses import dataclass, replace
from typing import Literal

MAX_CONTEXT = 1 << 20
SMALL_BATCH = 8  # the largest batch that backends give to their matrix-vector kernels
MAX_SEQUENCES = 256  # llama.cpp's own limit
CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")


@dataclass(frozen=True)
class Settings:
    """Names and defaults are those of llama-perplexity's long flags."""

    ctx_size: int = 512
    batch_size: int = 2048
    ubatch_size: int = 512
    chunks: int | None = None
    step: int | None = None
    score_from: int | None = None
    gpu_layers: int = -1
    flash_attn: Literal["on", "off", "auto"] = "auto"
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    kv_offload: bool = True
    op_offload: bool = True
    repack: bool = True
    split_mode: Literal["none", "layer", "row"] = "layer"
    threads: int | None = None

    def __post_init__(self) -> None:
        ranges = {
            "ctx_size": (4, MAX_CONTEXT),
            "batch_size": (1, MAX_CONTEXT),
            "ubatch_size": (1, MAX_CONTEXT),
            "chunks": (1, 1 << 30),
            "step": (1, min(self.batch_size, self.ctx_size)),
            "score_from": (0, self.ctx_size - 2),
            "gpu_layers": (-1, 1 << 20),
            "threads": (1, 512),
        }
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise ValueError(f"{name} is {value}, but must be from {low} to {high}")
        for name in ("cache_type_k", "cache_type_v"):
            if getattr(self, name) not in CACHE_TYPES:
                raise ValueError(f"{name} is {getattr(self, name)!r}; choose from {', '.join(CACHE_TYPES)}")
        if self.sequences > MAX_SEQUENCES:
            raise ValueError(f"batch_size holds over {MAX_SEQUENCES} chunks of ctx_size; lower batch_size")
        if self.flash_attn == "off" and self.cache_type_v.startswith(("q", "iq")):
            raise ValueError("a quantized cache_type_v needs flash attention; turn flash_attn on")

    @property
    def sequences(self) -> int:
        """How many chunks share one batch."""
        return max(1, self.batch_size // self.ctx_size)

    @property
    def call_size(self) -> int:
        return min(self.batch_size, self.sequences * self.ctx_size)

    @property
    def first_scored(self) -> int:
        return self.ctx_size // 2 if self.score_from is None else self.score_from

    @property
    def scored_at_once(self) -> int:
        """How many tokens of one sequence the engine computes together, where they are scored."""
        return min(self.step or self.ctx_size, self.batch_size, self.ubatch_size)

    @property
    def stepwise(self) -> bool:
        return self.scored_at_once <= SMALL_BATCH

    @property
    def quantized_cache(self) -> bool:
        return any(name.startswith(("q", "iq")) for name in (self.cache_type_k, self.cache_type_v))

    def whole_chunk(self) -> "Settings":
        """The same chunks, each computed at once."""
        ubatch_size = self.ubatch_size if self.ubatch_size > SMALL_BATCH else Settings.ubatch_size
        return replace(
            self, step=None, batch_size=max(self.batch_size, self.ctx_size), ubatch_size=ubatch_size
        )

    def batches(self, chunks: int) -> list[range]:
        """The chunks of each batch. The cache is cleared between batches."""
        return [range(at, min(at + self.sequences, chunks)) for at in range(0, chunks, self.sequences)]

    def calls(self) -> list[range]:
        """The positions that each engine call of a batch takes from every chunk."""
        prompt = self.first_scored if self.step else self.ctx_size
        spans = [(0, prompt, self.call_size), (prompt, self.ctx_size, self.step or 1)]
        return [
            range(at, min(at + size, stop)) for start, stop, size in spans for at in range(start, stop, size)
        ]
