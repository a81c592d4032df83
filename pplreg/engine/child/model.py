"""A loaded model."""

import ctypes as c
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pplreg.core.errors import PplregError
from pplreg.core.settings import Settings
from pplreg.core.trace import Array
from pplreg.engine.child import log
from pplreg.engine.child.library import MOST_DEVICES, Library, ModelOptions, Override, Vocabulary
from pplreg.engine.protocol import Device

_ALL_LAYERS = 9999  # older engines do not read -1 as "all"


def no_decoder(path: Path, kind: str) -> PplregError:
    return PplregError(
        f"{path} is {kind}, and has no perplexity. Name a causal decoder, which predicts each next token."
    )


class Model:
    def __init__(
        self,
        library: Library,
        path: Path,
        settings: Settings,
        gpus: Sequence[Device],
        vocab_only: bool = False,
    ) -> None:
        if not settings.repack:
            library.require("use_extra_bufts", "repack = false")
        if settings.split_mode == "tensor" and gpus:
            library.require("LLAMA_SPLIT_MODE_TENSOR", "split_mode = tensor")
        self.library, self.path, self.gpus = library, path, gpus
        layers = settings.gpu_layers if settings.gpu_layers >= 0 else _ALL_LAYERS
        self._overrides = self._placed(settings) if gpus and settings.overrides else None
        self._adapters: dict[Path, int] = {}
        self._parse_special, shares = settings.parse_special, settings.shares if gpus else []
        if len(shares) > len(gpus):
            raise PplregError(f"tensor_split has {len(shares)} shares for {len(gpus)} GPUs. Give fewer.")
        metadata = [text.encode() for rule in settings.metadata for text in rule]
        self._options = ModelOptions(
            devices=(c.c_int * len(gpus))(*(gpu.index for gpu in gpus)),
            device_count=len(gpus),
            gpu_layers=layers if gpus else 0,
            repack=settings.repack,
            mmap=settings.mmap,
            vocab_only=vocab_only,
            split_mode=settings.split_mode.encode(),
            shares=(c.c_float * MOST_DEVICES)(*shares) if shares else None,
            overrides=self._overrides,
            metadata=(c.c_char_p * (len(metadata) + 1))(*metadata),
        )
        start = log.mark()
        self.handle = library.api.pr_load_model(os.fsencode(path), c.byref(self._options))
        self.log = log.since(start)
        if not self.handle:
            raise log.load_refusal(self.log, path)
        if not vocab_only and (kind := library.api.pr_if_no_decoder(self.handle)):
            self.close()
            raise no_decoder(path, kind.decode())
        self.vocabulary = Vocabulary()
        library.api.pr_vocabulary(self.handle, c.byref(self.vocabulary))

    def _placed(self, settings: Settings) -> "c.Array[Override]":
        self.library.require("tensor_buft_overrides", "override_tensor")
        overrides = []
        for pattern, name in settings.overrides:
            if not (buffer := self.library.api.pr_buffer_type(name.encode(), self.gpus[0].index)):
                raise PplregError(f"the engine has no buffer {name}. Write CPU or GPU in override_tensor.")
            overrides.append(Override(pattern.encode(), buffer))
        return (Override * (len(overrides) + 1))(*overrides)

    def adapter(self, path: Path) -> int:
        if path not in self._adapters:
            start = log.mark()
            if not (handle := self.library.api.pr_load_adapter(self.handle, os.fsencode(path))):
                raise PplregError(
                    f"the engine cannot load the adapter {path}: {log.reason(log.since(start))}. "
                    "Name a LoRA adapter of this model."
                )
            self._adapters[path] = handle
        return self._adapters[path]

    def close(self) -> None:
        self.library.api.pr_free_model(self.handle)

    def tokenize(self, text: str) -> Array:
        if not self.vocabulary.has_tokenizer:
            raise PplregError(
                f"{self.path} has no tokenizer, so it cannot read a text. "
                "Convert it again with its vocabulary."
            )
        data = text.encode()
        tokens = np.empty(len(data) + 16, np.int32)
        given = (self.handle, data, len(data), self._parse_special)
        count = self.library.api.pr_tokenize(*given, tokens.ctypes.data, tokens.size)
        if count < 0:  # a vocabulary that spells a space with several bytes can need more
            tokens = np.empty(-count, np.int32)
            count = self.library.api.pr_tokenize(*given, tokens.ctypes.data, -count)
        return tokens[:count].copy()

    def spell(self, tokens: Sequence[int]) -> str:
        buffer = c.create_string_buffer(1024)
        pieces = []
        for token in tokens:
            length = self.library.api.pr_token_text(self.handle, token, buffer, len(buffer))
            pieces.append(buffer.raw[: max(length, 0)])
        return b"".join(pieces).decode(errors="replace")
