"""Converts a Llama or GPT-2 model in safetensors to a float32 GGUF, one tensor at a time."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from pplreg.core.errors import PplregError
from pplreg.core.trace import Array
from pplreg.inputs.convert_vocabulary import add_vocabulary
from pplreg.inputs.gguf_header import refuse_lfs_pointer

Config = dict[str, Any]
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
_GPT2_TRANSPOSED = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")  # Conv1D keeps [in, out]
_ELSEWHERE = "Convert it with llama.cpp's convert_hf_to_gguf.py, and name the GGUF file."


def _require(config: Config, key: str, *allowed: object) -> None:
    if config.get(key, allowed[0]) not in allowed:
        raise PplregError(f"pplreg cannot convert a model whose {key} is {config[key]!r}. {_ELSEWHERE}")


def _describe_llama(writer: gguf.GGUFWriter, config: Config) -> int:
    rope = config.get("rope_parameters") or {}
    _require(config, "hidden_act", "silu")
    _require(config, "rope_scaling", None)
    _require(rope, "rope_type", "default")
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(float(rope.get("rope_theta") or config.get("rope_theta", 10000)))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    return int(config["num_hidden_layers"])


def _describe_gpt2(writer: gguf.GGUFWriter, config: Config) -> int:
    _require(config, "activation_function", "gelu_new", "gelu_pytorch_tanh")
    _require(config, "scale_attn_weights", True)
    _require(config, "scale_attn_by_inverse_layer_idx", False)
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    return int(config["n_layer"])


_ARCHITECTURES: dict[str, tuple[gguf.MODEL_ARCH, Callable[[gguf.GGUFWriter, Config], int]]] = {
    "llama": (gguf.MODEL_ARCH.LLAMA, _describe_llama),
    "gpt2": (gguf.MODEL_ARCH.GPT2, _describe_gpt2),
}


def _rearranged(name: str, tensor: Array, config: Config) -> Array:
    if name.endswith(_GPT2_TRANSPOSED):
        return tensor.T
    if ".q_proj." in name or ".k_proj." in name:
        # transformers rotates the two halves of a head; ggml rotates neighbours.
        heads = (".k_proj." in name and config.get("num_key_value_heads")) or config["num_attention_heads"]
        return tensor.reshape(heads, 2, -1, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
    return tensor


def _tensors(folder: Path, files: ExitStack) -> Iterator[tuple[str, Any]]:
    paths = sorted(folder.glob("model*.safetensors"))
    if not paths:
        raise PplregError(f"{folder} has no model.safetensors. If it holds GGUF files, name one of them.")
    for path in paths:
        refuse_lfs_pointer(path)
        file: Any = files.enter_context(safe_open(path, framework="np"))
        yield from ((name, file) for name in sorted(file.keys()) if not name.endswith(_BUFFERS))


def _write(folder: Path, target: Path, files: ExitStack) -> None:
    tensors = list(_tensors(folder, files))
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") not in _ARCHITECTURES:
        raise PplregError(f"pplreg converts Llama and GPT-2, not {config.get('model_type')}. {_ELSEWHERE}")
    architecture, describe = _ARCHITECTURES[config["model_type"]]
    writer = files.enter_context(closing(gguf.GGUFWriter(target, config["model_type"])))
    layers = describe(writer, config)
    writer.add_block_count(layers)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    add_vocabulary(writer, folder, config)
    names = gguf.get_tensor_name_map(architecture, layers)
    for name, file in tensors:
        suffixes = (".weight", ".bias")
        new_name = names.get_name(name, suffixes) or names.get_name(f"transformer.{name}", suffixes)
        if new_name is None:
            raise PplregError(f"pplreg cannot convert the tensor {name}. {_ELSEWHERE}")
        shape = file.get_slice(name).get_shape()[:: -1 if name.endswith(_GPT2_TRANSPOSED) else 1]
        writer.add_tensor_info(new_name, shape, np.dtype(np.float32), 4 * int(np.prod(shape)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, file in tensors:
        tensor = _rearranged(name, file.get_tensor(name).astype(np.float32), config)
        writer.write_tensor_data(np.ascontiguousarray(tensor))


def convert(folder: Path, target: Path) -> None:
    try:
        with ExitStack() as files:
            _write(folder, target, files)
    except (SafetensorError, FileNotFoundError, KeyError, ValueError, TypeError) as error:
        cause = f"its JSON files lack {error}" if isinstance(error, KeyError) else error
        raise PplregError(f"cannot convert {folder}: {cause}. Fetch the model again.") from error
