"""Writes a recipe's model, or an adapter for any model, as a GGUF file."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from pplreg.core.errors import Unsupported
from pplreg.core.trace import Array
from pplreg.inputs.gguf_header import Header
from pplreg.inputs.zoo.recipe import Recipe, evaluate
from pplreg.inputs.zoo.weights import Weights, refuse_too_many

_TYPES = gguf.GGUFValueType
_VALUE_TYPES = {
    bool: _TYPES.BOOL,
    int: _TYPES.UINT32,
    float: _TYPES.FLOAT32,
    str: _TYPES.STRING,
    np.uint64: _TYPES.UINT64,
}
# Not the matrices that write to the residual stream: those must leave a mixture's lanes alone.
_ADAPTED = re.compile(r"blk\.\d+\.(attn_(q|k|v|qkv)|ffn_(up|gate)(_exps)?)\.weight")
_ADAPTER_RANK = 16


def _add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if isinstance(value, list):
        writer.add_key_value(key, value, _TYPES.ARRAY, _VALUE_TYPES[type(value[0])])
    elif value is not None:
        writer.add_key_value(key, value, _VALUE_TYPES[type(value)])


def _add_vocabulary(writer: gguf.GGUFWriter, size: int, adds_bos: bool) -> None:
    """Bytes, the SentencePiece space, and fillers that no text tokenizes to."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581"]
    fillers = [f"filler{index}" for index in range(size - len(tokens))]
    unknown, control, byte, normal = 2, 3, 6, 1
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + fillers)
    writer.add_token_types([unknown, control, control] + [byte] * 256 + [normal] * (1 + len(fillers)))
    writer.add_token_scores([0.0] * size)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(adds_bos)


def _tensors(recipe: Recipe, weights: Weights) -> Iterator[tuple[str, Array]]:
    names = recipe.parameters | {name: getattr(weights, name) for name in vars(Weights) if name[0] != "_"}
    parts = [(f"blk.{at}.", layer, recipe.kinds[at]) for at, layer in enumerate(recipe.layers)]
    for prefix, expressions, kind in (*parts, ("", recipe.ends, "")):
        for name, expression in expressions.items():
            if (tensor := evaluate(expression, names | {"kind": kind})) is not None:
                yield prefix + name, tensor


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def generate(recipe: Recipe, target: Path, tensors_per_file: int = 0, free_bytes: float = math.inf) -> None:
    refuse_too_many(recipe.weights, free_bytes)
    writer = gguf.GGUFWriter(target, recipe.architecture, split_max_tensors=tensors_per_file)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    names = recipe.parameters | {"kinds": recipe.kinds, "wide": lambda values: list(map(np.uint64, values))}
    for key, expression in recipe.keys.items():
        name = key[1:] if key.startswith("/") else f"{recipe.architecture}.{key}"
        _add_key(writer, name, evaluate(expression, names))
    _add_vocabulary(writer, recipe.parameters["vocabulary"], recipe.parameters["adds_bos"])
    for name, tensor in _tensors(
        recipe, Weights(recipe.parameters["seed"], recipe.reserves_lanes, free_bytes)
    ):
        writer.add_tensor(name, tensor)
    _finish(writer)


def generate_adapter(headers: list[Header], target: Path) -> None:
    """A LoRA adapter for the model that has these headers."""
    adapted = [tensor for header in headers for tensor in header.tensors if _ADAPTED.fullmatch(tensor.name)]
    if not adapted:
        raise Unsupported(
            "setting", "the model has no matrix that a generated adapter could adapt", "Drop `lora`."
        )
    weights, writer = Weights(0), gguf.GGUFWriter(target, str(headers[0].values["general.architecture"]))
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", _ADAPTER_RANK / 2)
    for tensor in adapted:
        columns, rows, *experts = tensor.shape
        halves = {"a": (*experts, _ADAPTER_RANK, columns), "b": (*experts, rows, _ADAPTER_RANK)}
        for half, shape in halves.items():
            writer.add_tensor(f"{tensor.name}.lora_{half}", weights.matrix(*shape).astype(np.float16))
    _finish(writer)
