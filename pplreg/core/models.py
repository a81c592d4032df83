"""A model on disk, and the weight types that one can be quantized to."""

from dataclasses import dataclass
from pathlib import Path

from pplreg.core.errors import suggest
from pplreg.core.trace import Array

NEED_IMPORTANCES = ("IQ3_XS", "IQ3_XXS", "Q2_K_S", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")
WEIGHT_TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0"),
    *("Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "MXFP4_MOE", "Q3_K_L", "Q3_K_M", "Q3_K_S"),
    *("IQ3_M", "IQ3_S", "Q2_K", "Q2_0", "TQ2_0", "TQ1_0", "Q1_0", "NVFP4", "F8_E4M3", *NEED_IMPORTANCES),
)
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "FP16": "F16", "FP32": "F32"}
SMALL_MODEL_PARAMETERS = 1_500_000_000  # 6 GB as float32


@dataclass(frozen=True)
class ModelFacts:
    weights: str  # a hash of the tensors, and of the metadata that affects results
    architecture: str
    tensor_types: dict[str, int]
    file_bytes: int
    parameters: int
    experts: int
    vocabulary: int
    longest_context: int | None  # set where positions are a table that ends
    layers: int
    width: int
    heads: int
    tokenizer: str  # a hash of the vocabulary and the architecture

    @property
    def may_fall_back_to_dense(self) -> bool:
        """It attends to chosen blocks only with flash attention, and a cache for each sequence."""
        return self.architecture == "minimax-m3"

    @property
    def small(self) -> bool:
        """Whether a few CPU cores score it in reasonable time."""
        return self.parameters <= SMALL_MODEL_PARAMETERS


@dataclass(frozen=True)
class Model:
    path: Path
    facts: ModelFacts
    quantized_from: str | None  # the weights of the source, where pplreg did the quantizing
    generated: bool
    heavy_tails: bool  # rounding can choose another expert, or another token to attend to
    exact_embedding: bool = False  # quantizing must leave it alone
    pure: bool = False  # quantizing gives every matrix the one type
    adapter: "Model | None" = None


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    start: int
    size: int


@dataclass(frozen=True)
class Quantizing:
    source: Path
    target: Path
    file_type: str
    pure: bool  # every matrix gets that type, not llama.cpp's usual mix
    exact_embedding: bool
    importances: dict[str, Array]


def needs_tables(file_type: str) -> bool:
    """Its quantizer first lists the neighbours of each point of a large grid, which takes seconds."""
    return file_type.startswith(("IQ1", "IQ2"))


def weight_type(text: str) -> str:
    name = text.strip().upper().replace("-", "_")
    name = _ALIASES.get(name, name)
    if name not in WEIGHT_TYPES:
        raise ValueError(f"{text!r} is not a type that pplreg can quantize to; {suggest(name, WEIGHT_TYPES)}")
    return name
