"""A loaded model, and the contexts that run it."""

import ctypes as c
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pplreg.core.errors import PplregError, Unsupported
from pplreg.core.settings import Settings
from pplreg.core.trace import Array
from pplreg.engine.child import log
from pplreg.engine.child.library import ON_NODE, ContextOptions, Library, Vocabulary
from pplreg.engine.child.nodes import Hook
from pplreg.engine.protocol import Device

_ALL_LAYERS = 9999  # older engines do not read -1 as "all"
_CONTEXT_PADDING = 256
_OUT_OF_ROOM = (1, -2)


class ComputeFailure(Exception):
    """The engine reported that a valid batch failed to compute."""


def _require(library: Library, feature: str, setting: str) -> None:
    if feature not in library.features:
        raise Unsupported(
            f"this engine lacks the setting {setting} (its llama.h has no {feature}). "
            "Leave the case out with -k, or use a newer engine."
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
            _require(library, "use_extra_bufts", "repack = false")
        self.library, self.path, self.gpus = library, path, gpus
        layers = settings.gpu_layers if settings.gpu_layers >= 0 else _ALL_LAYERS
        start = log.mark()
        self.handle = library.api.pr_load_model(
            os.fsencode(path),
            (c.c_int * len(gpus))(*(gpu.index for gpu in gpus)),
            len(gpus),
            layers if gpus else 0,
            settings.split_mode.encode(),
            settings.repack,
            vocab_only,
        )
        self.log = log.since(start)
        if not self.handle:
            raise PplregError(
                f"the engine cannot load {path}: {log.reason(self.log)}. "
                "Check that this engine knows the model, and that memory suffices."
            )
        self.vocabulary = Vocabulary()
        library.api.pr_vocabulary(self.handle, c.byref(self.vocabulary))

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
        count = self.library.api.pr_tokenize(self.handle, data, len(data), tokens.ctypes.data, tokens.size)
        if count < 0:  # a vocabulary that spells a space with several bytes can need more
            tokens = np.empty(-count, np.int32)
            count = self.library.api.pr_tokenize(self.handle, data, len(data), tokens.ctypes.data, -count)
        return tokens[:count].copy()

    def spell(self, tokens: Sequence[int]) -> str:
        buffer = c.create_string_buffer(1024)
        pieces = []
        for token in tokens:
            length = self.library.api.pr_token_text(self.handle, token, buffer, len(buffer))
            pieces.append(buffer.raw[: max(length, 0)])
        return b"".join(pieces).decode(errors="replace")


class Context:
    def __init__(
        self, model: Model, settings: Settings, hook: Hook | None = None, census: bool = False
    ) -> None:
        if not settings.op_offload and model.gpus:
            _require(model.library, "op_offload", "op_offload = false")
        self.model, self.settings, self.hook = model, settings, hook
        self._api = model.library.api
        self._hook_error: BaseException | None = None
        self._armed = False
        self._callback = ON_NODE(self._on_node) if hook else None
        if census:
            self._callback = c.cast(self._api.pr_census_on_node, ON_NODE)
        options = self._options()
        start = log.mark()
        self.handle = self._api.pr_open_context(model.handle, c.byref(options), self._callback)
        if not self.handle:
            raise log.refusal(log.since(start))
        try:
            self._confirm_sizes(options)
            self.flash_attn = log.confirm_context(log.since(start), settings)
            self._warm_up()
        except BaseException:
            self.close()
            raise
        self._armed = True
        self._api.pr_census_clear()

    def _options(self) -> ContextOptions:
        settings = self.settings
        return ContextOptions(
            n_ctx=settings.ctx_size * settings.sequences,
            n_batch=settings.call_size,
            n_ubatch=min(settings.ubatch_size, settings.call_size),
            sequences=settings.sequences,
            threads=settings.threads,
            flash_attn={"on": 1, "off": 0, "auto": -1}[settings.flash_attn],
            type_k=self._api.pr_tensor_type(settings.cache_type_k.encode()),
            type_v=self._api.pr_tensor_type(settings.cache_type_v.encode()),
            kv_offload=settings.kv_offload,
            op_offload=settings.op_offload,
            heartbeat=not self.model.gpus,  # on Metal, an abort callback changes how work is queued
        )

    def _confirm_sizes(self, live: ContextOptions) -> None:
        asked = self._options()
        # Older engines raise a small batch to 64, and all pad the context of each sequence.
        padding = {"n_ctx": _CONTEXT_PADDING * asked.sequences, "n_batch": max(0, 64 - asked.n_batch)}
        for name in ("n_ctx", "n_batch", "n_ubatch", "sequences", "threads"):
            if not 0 <= getattr(live, name) - getattr(asked, name) <= padding.get(name, 0):
                raise log.mismatch(name, getattr(asked, name), getattr(live, name))

    def _warm_up(self) -> None:
        vocabulary = self.model.vocabulary
        special = [token for token in (vocabulary.bos, vocabulary.eos) if 0 <= token < vocabulary.size]
        tokens = np.array([(special or [0])[: self.settings.call_size]], np.int32)
        self.decode(tokens, range(tokens.size), tokens.size - 1)

    def _on_node(self, tensor: int, asking: bool, _: int) -> bool:
        if self.hook is None or not self._armed or self._hook_error:
            return not asking
        try:
            if asking:
                return self.hook.wants(tensor)
            self.hook.computed(tensor)
        except BaseException as error:  # it cannot unwind through C, so `decode` raises it
            self._hook_error = error
        return not asking

    def clear(self) -> None:
        self._api.pr_clear(self.handle)

    def decode(self, tokens: Array, positions: range, first_output: int, wait: bool = True) -> None:
        if self.hook and self._armed:
            self.hook.begin_call(positions)
        start = log.mark()
        status = self._api.pr_decode(
            self.handle,
            tokens.ctypes.data,
            *tokens.shape,
            positions.start,
            positions.stop,
            first_output,
            wait,
        )
        if error := self._hook_error:
            self._hook_error = None
            raise error
        if status in _OUT_OF_ROOM:
            raise PplregError(
                f"the engine has no room for this batch: {log.reason(log.since(start))}. Use a smaller one."
            )
        if status:
            raise ComputeFailure(f"decoding failed with status {status}")

    def logits(self) -> int:
        """The address of the last call's logits, valid until the next call."""
        address: int = self._api.pr_logits(self.handle)
        return address

    def close(self) -> None:
        self._api.pr_close_context(self.handle)
