"""Small random models for shapes that the real ones lack. They have the same bytes on every machine."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pplreg.core.trace import Array

if TYPE_CHECKING:
    import gguf

_ROUTING_LANES = 32  # one quantization block


@dataclass(frozen=True)
class Recipe:
    architecture: str = "llama"
    width: int = 256  # K-quants need rows of a multiple of 256
    layers: int = 2
    head_size: int = 64
    experts: int = 0
    vocabulary: int = 512
    adds_bos: bool = True
    seed: int = 0
    steady_routing: bool = True


RECIPES = {
    "tiny": Recipe(),
    "head128": Recipe(width=512, layers=3, head_size=128),
    "moe": Recipe(experts=8, adds_bos=False),
    "recurrent": Recipe(architecture="mamba"),
    "vocab150k": Recipe(vocabulary=150_000),
}


class _Weights:
    def __init__(self, seed: int) -> None:
        self.random = np.random.RandomState(seed)  # its integers are the same in every numpy

    def noise(self, *shape: int, size: float = 1.0) -> Array:
        """Bell-shaped, with a standard deviation of about `size`, from exact arithmetic alone."""
        draws = self.random.randint(-4096, 4097, (3, *shape), dtype=np.int16)
        return np.asarray(draws.sum(axis=0, dtype=np.float32) * np.float32(size / 4096))

    def matrix(self, *shape: int, gain: float = 1.0) -> Array:
        return self.noise(*shape, size=gain / np.sqrt(shape[-1]))

    def norm(self, width: int) -> Array:
        return 1 + self.noise(width, size=0.1)


def _attention_block(recipe: Recipe, weights: _Weights) -> dict[str, Array]:
    width, hidden = recipe.width, 2 * recipe.width
    experts, suffix = ((recipe.experts,), "_exps") if recipe.experts else ((), "")
    block = {
        "attn_norm.weight": weights.norm(width),
        "attn_q.weight": weights.matrix(width, width, gain=1.4),  # peaked, so that positions matter
        "attn_k.weight": weights.matrix(width // 2, width, gain=1.4),
        "attn_v.weight": weights.matrix(width // 2, width),
        "attn_output.weight": weights.matrix(width, width),
        "ffn_norm.weight": weights.norm(width),
        f"ffn_gate{suffix}.weight": weights.matrix(*experts, hidden, width),
        f"ffn_up{suffix}.weight": weights.matrix(*experts, hidden, width),
        f"ffn_down{suffix}.weight": weights.matrix(*experts, width, hidden),
    }
    if recipe.experts and not recipe.steady_routing:
        block["ffn_gate_inp.weight"] = weights.matrix(recipe.experts, width)
    elif recipe.experts:
        # The router reads only lanes that no layer writes, and whose values are far apart. Rounding then
        # never picks another expert, so the noise floor is as low as a dense model's.
        block["attn_output.weight"][:_ROUTING_LANES] = 0
        block["ffn_down_exps.weight"][:, :_ROUTING_LANES] = 0
        block["ffn_norm.weight"][:_ROUTING_LANES] = 1
        router = np.zeros((recipe.experts, width), np.float32)
        router[np.arange(recipe.experts), weights.random.permutation(recipe.experts)] = 1
        block["ffn_gate_inp.weight"] = router
    return block


def _recurrent_block(recipe: Recipe, weights: _Weights, state: int, rank: int) -> dict[str, Array]:
    width, inner = recipe.width, 2 * recipe.width
    return {
        "attn_norm.weight": weights.norm(width),
        "ssm_in.weight": weights.matrix(2 * inner, width),
        "ssm_conv1d.weight": weights.matrix(inner, 4),
        "ssm_conv1d.bias": weights.noise(inner, size=0.1),
        "ssm_x.weight": weights.matrix(rank + 2 * state, inner, gain=2),
        "ssm_dt.weight": weights.matrix(inner, rank, gain=0.5),
        "ssm_dt.bias": weights.noise(inner, size=0.5) - 2,
        "ssm_a": -0.1 - np.abs(weights.noise(inner, state, size=0.5)),
        "ssm_d": weights.norm(inner),
        "ssm_out.weight": weights.matrix(width, inner),
    }


def _add_vocabulary(writer: "gguf.GGUFWriter", recipe: Recipe) -> None:
    """Bytes, the SentencePiece space, and fillers that no text tokenizes to."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581"]
    fillers = [f"filler{index}" for index in range(recipe.vocabulary - len(tokens))]
    unknown, control, byte, normal = 2, 3, 6, 1
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + fillers)
    writer.add_token_types([unknown, control, control] + [byte] * 256 + [normal] * (1 + len(fillers)))
    writer.add_token_scores([0.0] * recipe.vocabulary)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(recipe.adds_bos)


def generate(recipe: Recipe, target: Path, tensors_per_file: int = 0) -> None:
    import gguf

    weights, width = _Weights(recipe.seed), recipe.width
    writer = gguf.GGUFWriter(target, recipe.architecture, split_max_tensors=tensors_per_file)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_block_count(recipe.layers)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    _add_vocabulary(writer, recipe)
    if recipe.architecture == "mamba":
        state, rank = 16, 32
        writer.add_feed_forward_length(0)
        writer.add_head_count(0)
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(2 * width)
        writer.add_ssm_state_size(state)
        writer.add_ssm_time_step_rank(rank)
        blocks = [_recurrent_block(recipe, weights, state, rank) for _ in range(recipe.layers)]
    else:
        writer.add_feed_forward_length(2 * width)
        writer.add_head_count(width // recipe.head_size)
        writer.add_head_count_kv(width // recipe.head_size // 2)
        writer.add_rope_dimension_count(recipe.head_size)
        blocks = [_attention_block(recipe, weights) for _ in range(recipe.layers)]
    embedding = weights.noise(recipe.vocabulary, width)
    if recipe.experts:
        writer.add_expert_count(recipe.experts)
        writer.add_expert_used_count(2)
        embedding[:, :_ROUTING_LANES] = 0
        for row in embedding:
            row[: recipe.experts] = (weights.random.permutation(recipe.experts) - recipe.experts / 2) / 2
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output_norm.weight", weights.norm(width))
    writer.add_tensor("output.weight", weights.matrix(recipe.vocabulary, width, gain=2))
    for layer, block in enumerate(blocks):
        for name, tensor in block.items():
            writer.add_tensor(f"blk.{layer}.{name}", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
