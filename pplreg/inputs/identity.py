"""A model's identity: a hash of its tensors and of the metadata that affects results."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import xxhash

from pplreg.core.errors import PplregError
from pplreg.core.models import ModelFacts, StoredTensor
from pplreg.inputs.gguf_header import read_header
from pplreg.store.files import cache_dir, key_of, made_once, stamp

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_DESCRIPTIVE = re.compile(
    r"general\.(?!architecture)|split\.|quantize\.|tokenizer\.(chat_template|huggingface)"
)
_TOKENIZING = re.compile(r"tokenizer\.|general\.architecture")
_READ_SIZE = 1 << 22
_SHOWN_AS = {"type42": "q2_0", "type43": "f8_e4m3"}


def shard_names(name: str) -> list[str]:
    """All the files of a split model, given any one of them."""
    found = _SHARD.fullmatch(name)
    if not found:
        return [name]
    return [f"{found[1]}-{number:05}-of-{found[3]}.gguf" for number in range(1, int(found[3]) + 1)] or [name]


def shard_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in shard_names(path.name)]


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    parts = shard_paths(path)
    return {t.name: StoredTensor(part, t.start, t.size) for part in parts for t in read_header(part).tensors}


def _measure(paths: list[Path]) -> ModelFacts:
    headers = [read_header(path) for path in paths]
    tensors = [tensor for header in headers for tensor in header.tensors]
    if not tensors:
        raise PplregError(f"{paths[0]} holds no tensors. Name a model, not a vocabulary.")
    entries = {
        key: xxhash.xxh3_128_hexdigest(value)
        for key, value in headers[0].encoded.items()
        if not _DESCRIPTIVE.match(key)
    }
    parameters = 0
    for path, header in zip(paths, headers, strict=True):
        with path.open("rb") as file:
            for tensor in header.tensors:
                digest = xxhash.xxh3_128(f"{tensor.type} {[n for n in tensor.shape if n > 1]}".encode())
                file.seek(tensor.start)
                for at in range(0, tensor.size, _READ_SIZE):
                    digest.update(file.read(min(_READ_SIZE, tensor.size - at)))
                entries[f"tensor {tensor.name}"] = digest.hexdigest()
                parameters += math.prod(tensor.shape)
    values = headers[0].values

    def number(key: str) -> int:
        """0 where the file has none, or one for each layer."""
        value = values.get(f"{values.get('general.architecture')}.{key}")
        return value if isinstance(value, int) else 0

    return ModelFacts(
        weights=xxhash.xxh3_128_hexdigest(json.dumps(entries, sort_keys=True).encode()),
        architecture=str(values.get("general.architecture")),
        tensor_types=dict(sorted(Counter(_SHOWN_AS.get(t.type, t.type) for t in tensors).items())),
        file_bytes=sum(path.stat().st_size for path in paths),
        parameters=parameters,
        experts=number("expert_count"),
        vocabulary=next((t.shape[-1] for t in tensors if t.name == "token_embd.weight"), 1),
        longest_context=next((t.shape[-1] for t in tensors if t.name == "position_embd.weight"), None),
        layers=number("block_count"),
        width=number("embedding_length"),
        heads=number("attention.head_count"),
        tokenizer=key_of({key: entries[key] for key in entries if _TOKENIZING.match(key)}),
    )


def _entry(key: str) -> Path:
    return cache_dir("identities") / f"5-{key}.json"


def forget(path: Path) -> None:
    """For a model that is about to be deleted."""
    entry = _entry(stamp([path]))
    for file in (entry, entry.with_name(f"{entry.name}.lock")):
        file.unlink(missing_ok=True)


def remembered_facts(key: str, files: Callable[[], list[Path]]) -> ModelFacts:
    """The files are asked for only the first time."""
    entry = made_once(_entry(key), lambda target: target.write_text(json.dumps(asdict(_measure(files())))))
    try:
        return ModelFacts(**json.loads(entry.read_text()))
    except (ValueError, TypeError):
        entry.unlink()
        return _measure(files())


def model_facts(path: Path) -> ModelFacts:
    """Read the model once; later calls cost a `stat`."""
    paths = shard_paths(path)
    for part in paths:
        if not part.is_file():
            what = "a part of the split model" if len(paths) > 1 else "the model"
            raise PplregError(f"{what} is missing: {part}. Check the path.")
    return remembered_facts(stamp(paths), lambda: paths)
