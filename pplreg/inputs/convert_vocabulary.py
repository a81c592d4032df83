"""Carries a tokenizer.json over into GGUF metadata."""

import json
import re
from pathlib import Path
from typing import Any

import gguf

from pplreg.core.errors import PplregError

Json = dict[str, Any]


def _merges(model: Json) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def _pre_tokenizer(tokenizer: Json, adds_space: bool) -> str | None:
    """llama.cpp's name for the way that the text is split before merging."""
    steps = _steps(tokenizer, "pre_tokenizer", "pretokenizers")
    kinds = [step.get("type") for step in steps]
    if tokenizer.get("normalizer") or adds_space:
        return None
    if kinds == ["ByteLevel"]:
        return "gpt-2"
    if kinds == ["Digits", "ByteLevel"] and steps[0].get("individual_digits"):
        return "smollm"
    if kinds == ["Split", "ByteLevel"] and r"\p{N}{1,3}" in steps[0]["pattern"].get("Regex", ""):
        return "llama-bpe"
    return None


def _adds_bos(tokenizer: Json) -> bool:
    templates = [
        step["single"] for step in _steps(tokenizer, "post_processor", "processors") if "single" in step
    ]
    return any("SpecialToken" in template[0] for template in templates)


def _steps(tokenizer: Json, stage: str, sequence: str) -> list[Json]:
    first = tokenizer.get(stage) or {}
    steps: list[Json] = first.get(sequence, [first])
    return steps


def _adds_space(tokenizer: Json, folder: Path) -> bool:
    """Before the first word. tokenizer_config.json has the last say, as in transformers."""
    path = folder / "tokenizer_config.json"
    if path.exists() and (stated := json.loads(path.read_bytes()).get("add_prefix_space")) is not None:
        return bool(stated)
    for step in (
        *_steps(tokenizer, "normalizer", "normalizers"),
        *_steps(tokenizer, "pre_tokenizer", "pretokenizers"),
    ):
        if step.get("type") == "Metaspace":
            return step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
        if step.get("type") == "Prepend" or step.get("add_prefix_space"):
            return True
    return False


def _add_sentencepiece(writer: gguf.GGUFWriter, model: Json, tokens: list[str], kinds: list[int]) -> None:
    # llama.cpp merges the pair with the best score first, so the rank of a merge becomes a score.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(_merges(model))))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])
    for index, token in enumerate(tokens):
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            kinds[index] = gguf.TokenType.BYTE


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, config: Json) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    model = tokenizer["model"]
    tokens = [f"[PAD{index}]" for index in range(config["vocab_size"])]
    kinds: list[int] = [gguf.TokenType.UNUSED] * len(tokens)
    entries = [(index, text, gguf.TokenType.NORMAL) for text, index in dict(model["vocab"]).items()]
    for added in tokenizer.get("added_tokens", []):
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries.append((added["id"], added["content"], kind))
    adds_space = _adds_space(tokenizer, folder)
    pre_tokenizer = _pre_tokenizer(tokenizer, adds_space)
    if "merges" not in model or not (pre_tokenizer or model.get("byte_fallback")):
        raise PplregError(
            f"pplreg cannot convert the tokenizer in {folder}. "
            "Convert the model with llama.cpp's convert_hf_to_gguf.py, and name the GGUF file."
        )
    for index, text, kind in entries:
        if index < len(tokens):
            tokens[index], kinds[index] = text, kind
    if pre_tokenizer:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer)
        writer.add_token_merges([" ".join(pair) for pair in _merges(model)])
    else:
        _add_sentencepiece(writer, model, tokens, kinds)
        if not adds_space:  # the engine adds one unless it is told otherwise
            writer.add_add_space_prefix(False)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_add_bos_token(_adds_bos(tokenizer))
    for key, add in (("bos_token_id", writer.add_bos_token_id), ("eos_token_id", writer.add_eos_token_id)):
        if (value := config.get(key)) is not None:
            add(value[0] if isinstance(value, list) else value)
