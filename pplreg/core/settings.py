"""The settings that choose a kernel path."""

import re
from dataclasses import dataclass, replace
from typing import Literal

MAX_CONTEXT = 1 << 20
SMALL_BATCH = 8  # the largest batch that backends give to their matrix-vector kernels
MAX_SEQUENCES = 256  # llama.cpp's own limit
CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1", "f8_e4m3")
DRAFT = 4  # the tokens that a cache operation decodes and throws away
_SHIFTING_EVENTS = ("shift", "discard", "divide")
EVENTS = ("visit", "draft", *_SHIFTING_EVENTS, "copy", "move", "restore", "checkpoint", "reload", "keep")
_SERVED = frozenset(EVENTS) - {"divide"}  # no server does that, so it must be named
_METADATA = {
    "int": r"-?\d{1,18}",
    "float": r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?",
    "bool": "true|false",
    "str": ".*",
}
_EXPERTS_ON_HOST = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps=CPU"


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
    split_mode: Literal["none", "layer", "row", "tensor"] = "layer"
    threads: int | None = None
    kv_unified: bool = False
    swa_full: bool = False
    rope_scaling: Literal["none", "linear", "yarn"] | None = None  # None takes the model's, as below
    rope_scale: float | None = None
    rope_freq_base: float | None = None
    yarn_orig_ctx: int | None = None
    override_tensor: str | None = None
    cpu_moe: bool = False
    cache_op: Literal["shift", "rewind", "copy", "restore", "mixed", "traffic"] | None = None
    cache_sequence: int = 0
    traffic_seed: int = 0
    traffic_events: str | None = None  # only these of the seed's events, each as KIND or KIND@NUMBER
    cache_size: int | None = None  # the room for each sequence, where that is more than ctx_size
    n_cpu_moe: int = 0
    tensor_split: str | None = None
    override_kv: str | None = None
    mmap: bool = True
    parse_special: bool = False
    ramp: bool = False  # the steps are of 1, 2, 3 and so on up to `step` tokens, and then begin again

    def __post_init__(self) -> None:
        ranges = {
            "ctx_size": (4, MAX_CONTEXT),
            "batch_size": (1, MAX_CONTEXT),
            "ubatch_size": (1, MAX_CONTEXT),
            "chunks": (1, 1 << 30),
            "step": (1, min(self.batch_size, self.ctx_size)),
            "score_from": (2 if self.cache_op else 0, self.ctx_size - 2),
            "gpu_layers": (-1, 1 << 20),
            "threads": (1, 512),
            "rope_scale": (0.001, 1e6),
            "rope_freq_base": (2, 1e12),
            "yarn_orig_ctx": (1, MAX_CONTEXT),
            "cache_sequence": (0, self.sequences - 1),
            "n_cpu_moe": (0, 1024),
            "traffic_seed": (0, 1 << 30),
            "cache_size": (self.ctx_size, MAX_CONTEXT),
        }
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise ValueError(f"{name} is {value}, but must be from {low} to {high}")
        for name in ("cache_type_k", "cache_type_v"):
            if getattr(self, name) not in CACHE_TYPES:
                raise ValueError(f"{name} is {getattr(self, name)!r}; choose from {', '.join(CACHE_TYPES)}")
        if self.sequences + self.spare_sequences > MAX_SEQUENCES:
            raise ValueError(f"batch_size holds over {MAX_SEQUENCES} chunks of ctx_size; lower batch_size")
        if self.flash_attn == "off" and self.cache_type_v.startswith(("q", "iq")):
            raise ValueError("a quantized cache_type_v needs flash attention; turn flash_attn on")
        if self.flash_attn == "off" and self.split_mode == "tensor":
            raise ValueError("the split_mode tensor needs flash attention; turn flash_attn on")
        if self.ramp and not self.step:
            raise ValueError("ramp rises to `step`; set step too")
        if self.cache_op == "mixed" and self.sequences < 2:
            raise ValueError("cache_op mixed needs several sequences; raise batch_size to twice ctx_size")
        if self.cache_op and self.call_size < self.sequences + DRAFT:
            raise ValueError(f"cache_op needs a batch_size over {DRAFT}; raise it")
        if (self.traffic_seed or self.traffic_events is not None) and self.cache_op != "traffic":
            raise ValueError("traffic_seed and traffic_events describe a traffic; set cache_op to traffic")
        for event in self._named_events:
            if not re.fullmatch(rf"({'|'.join(EVENTS)})(@(0|[1-9]\d*))?", event):
                raise ValueError(f"traffic_events has {event!r}; choose from {', '.join(EVENTS)}")
        if self.tensor_split is not None and not (
            re.fullmatch(r"(\d+\.?\d*[,/])*\d+\.?\d*", self.tensor_split) and any(self.shares)
        ):
            raise ValueError("tensor_split takes a share for each GPU, as in 3,1")
        _ = self.metadata
        for pattern, buffer in self.overrides:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"override_tensor has a wrong pattern {pattern!r}: {error}") from error
            if not pattern or not buffer:
                raise ValueError("override_tensor takes PATTERN=BUFFER, as in ffn_up=CPU,token_embd=GPU")

    @property
    def overrides(self) -> list[tuple[str, str]]:
        """Patterns of tensor names, each with the buffer for those that it matches."""
        rules = [*(self.override_tensor.split(",") if self.override_tensor else ())]
        rules += [_EXPERTS_ON_HOST] if self.cpu_moe else []
        layers = "|".join(map(str, range(self.n_cpu_moe)))
        rules += [rf"blk\.({layers}){_EXPERTS_ON_HOST}"] if layers else []
        return [(pattern, buffer) for pattern, _, buffer in (rule.rpartition("=") for rule in rules)]

    @property
    def shares(self) -> list[float]:
        return [float(share) for share in re.split("[,/]", self.tensor_split)] if self.tensor_split else []

    @property
    def metadata(self) -> list[tuple[str, str, str]]:
        """The key, the type and the value of each override."""
        found = []
        for rule in re.split(r",(?=[\w.-]+=\w+:)", self.override_kv) if self.override_kv is not None else ():
            parts = re.fullmatch(r"([\w.-]{1,127})=(\w+):(.*)", rule, re.ASCII)
            if (
                not parts
                or not re.fullmatch(_METADATA.get(parts[2], "(?!)"), parts[3])
                or len(parts[3].encode()) > 127
            ):
                raise ValueError(
                    f"override_kv has {rule!r}. Write KEY=TYPE:VALUE, with the type int, float, bool or str"
                )
            found.append((parts[1], parts[2], parts[3]))
        return found

    @property
    def sequences(self) -> int:
        """How many chunks share one batch."""
        return max(1, self.batch_size // self.ctx_size)

    @property
    def spare_sequences(self) -> int:
        return 2 if self.cache_op == "traffic" else int(self.cache_op in ("copy", "restore"))

    @property
    def cells(self) -> int:
        """The size of the whole cache, in tokens."""
        return (self.cache_size or self.ctx_size) * (self.sequences + self.spare_sequences)

    @property
    def _named_events(self) -> list[str]:
        return (
            [] if self.traffic_events is None else [each.strip() for each in self.traffic_events.split(",")]
        )

    @property
    def event_kinds(self) -> set[str]:
        named = {event.partition("@")[0] for event in self._named_events}
        return named or set(_SERVED if self.cache_op == "traffic" else ())

    def has_event(self, name: str) -> bool:
        return not {name, name.partition("@")[0]}.isdisjoint(self._named_events or _SERVED)

    @property
    def rollback(self) -> int:
        """How many tokens a recurrent state must be able to take back."""
        return DRAFT if self.cache_op == "rewind" or "draft" in self.event_kinds else 0

    @property
    def shifts(self) -> bool:
        return self.cache_op == "shift" or not self.event_kinds.isdisjoint(_SHIFTING_EVENTS)

    @property
    def call_size(self) -> int:
        return min(self.batch_size, self.sequences * self.ctx_size)

    @property
    def first_scored(self) -> int:
        return self.ctx_size // 2 if self.score_from is None else self.score_from

    @property
    def scored_at_once(self) -> int:
        """How many tokens of one sequence the engine computes together, where they are scored."""
        step = self.step or (1 if self.cache_op == "traffic" else self.ctx_size)
        return min(step, self.batch_size, self.ubatch_size)

    @property
    def stepwise(self) -> bool:
        return self.scored_at_once <= SMALL_BATCH

    @property
    def quantized_cache(self) -> bool:
        return any(name.startswith(("q", "iq", "f8")) for name in (self.cache_type_k, self.cache_type_v))

    def whole_chunk(self) -> "Settings":
        """The same chunks, each computed at once."""
        ubatch_size = self.ubatch_size if self.ubatch_size > SMALL_BATCH else Settings.ubatch_size
        batch_size = max(self.batch_size, self.ctx_size)
        return replace(self.plain(), step=None, ramp=False, batch_size=batch_size, ubatch_size=ubatch_size)

    def plain(self) -> "Settings":
        """The same chunks, with no cache operation, in a cache of their own size."""
        plain = ("cache_op", "cache_sequence", "traffic_seed", "traffic_events", "cache_size")
        return replace(self, **{name: getattr(Settings, name) for name in plain})

    def batches(self, chunks: int) -> list[range]:
        """The chunks of each batch. The cache is cleared between batches."""
        return [range(at, min(at + self.sequences, chunks)) for at in range(0, chunks, self.sequences)]
