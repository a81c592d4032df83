"""A context: the cache and the settings that a loaded model runs with."""

import ctypes as c
import os
import tempfile
from collections.abc import Sequence

import numpy as np

from pplreg.core.errors import OutOfMemory, Unsupported
from pplreg.core.script import script
from pplreg.core.settings import Settings
from pplreg.core.steps import CacheCan, Edit, Step
from pplreg.core.trace import Array
from pplreg.engine.child import log
from pplreg.engine.child.library import ON_NODE, ContextOptions
from pplreg.engine.child.model import Model, no_decoder
from pplreg.engine.child.nodes import Hook

_CONTEXT_PADDING = 256
_OUT_OF_ROOM = (1, -2)


class ComputeFailure(Exception):
    """The engine reported that a valid batch failed to compute."""


class Context:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        adapter: int | None = None,
        hook: Hook | None = None,
        census: bool = False,
        timed: bool = False,
        dirty: bool = False,
    ) -> None:
        if not settings.op_offload and model.gpus:
            model.library.require("op_offload", "op_offload = false")
        for name in ("kv_unified", "swa_full"):
            if getattr(settings, name):
                model.library.require(name, name)
        self._adapter, self._timed, self._dirty = adapter, timed, dirty
        self._saved: dict[int, bytes] = {}  # by the sequence that it is of
        self.model, self.settings, self.hook = model, settings, hook
        self._api = model.library.api
        self._hook_error: BaseException | None = None
        self._armed = bool(hook and hook.sees_warm_up)
        self._callback = ON_NODE(self._on_node) if hook else None
        if census:
            self._callback = c.cast(self._api.pr_census_on_node, ON_NODE)
        options = self._options()
        if min(options.type_k, options.type_v) < 0:
            raise Unsupported(
                "type", "this engine lacks that cache type", "Choose another, or use a newer engine."
            )
        self._ask_the_device(options)
        start = log.mark()
        self.handle = self._api.pr_open_context(model.handle, c.byref(options), self._callback)
        if not self.handle:
            raise log.refusal(log.since(start))
        try:
            if not self._api.pr_has_memory(self.handle):
                raise no_decoder(model.path, "a model that reads a whole text at once")
            self._confirm_sizes(options)
            self.flash_attn = log.confirm_context(log.since(start), settings)
            if settings.cache_op == "shift":  # one that cannot may abort on the prompt's positions
                self.edit(Edit("shift", 0, 0))
            if not model.library.is_traced:  # its numbers are thrown away, so what it runs is not tested
                self._warm_up()
        except BaseException:
            self.close()
            raise
        self._armed = True
        self._api.pr_census_clear()

    def _options(self) -> ContextOptions:
        settings = self.settings
        return ContextOptions(
            n_ctx=settings.cells,
            n_batch=settings.call_size,
            n_ubatch=min(settings.ubatch_size, settings.call_size),
            sequences=settings.sequences + settings.spare_sequences,
            threads=settings.threads,
            flash_attn={"on": 1, "off": 0, "auto": -1}[settings.flash_attn],
            type_k=self._api.pr_tensor_type(settings.cache_type_k.encode()),
            type_v=self._api.pr_tensor_type(settings.cache_type_v.encode()),
            kv_offload=settings.kv_offload,
            op_offload=settings.op_offload,
            # On Metal, an abort callback changes how work is queued.
            heartbeat=not self.model.gpus and not self._timed,
            timed=self._timed,
            kv_unified=settings.kv_unified,
            swa_full=settings.swa_full,
            dirty=self._dirty,
            rollback=settings.rollback,
            yarn_orig_ctx=settings.yarn_orig_ctx or 0,
            rope_freq_base=settings.rope_freq_base or 0,
            rope_freq_scale=1 / settings.rope_scale if settings.rope_scale else 0,
            rope_scaling=settings.rope_scaling and settings.rope_scaling.encode(),
            adapter=self._adapter,
        )

    def _ask_the_device(self, options: ContextOptions) -> None:
        settings, devices = self.settings, self.model.library.inventory.devices
        offloaded = self.model.gpus if settings.kv_offload and settings.gpu_layers not in (0, 1) else ()
        caches = (
            (settings.cache_type_k, options.type_k, settings.shifts),
            (settings.cache_type_v, options.type_v, False),
        )
        for device in offloaded or [each for each in devices if each.name == "CPU"]:
            for name, number, shifts in caches:
                if op := self._api.pr_lacks_for_cache(device.index, number, shifts):
                    cause = f"{device.name} does not support {op.decode()} into a cache of the type {name}"
                    raise Unsupported("op", cause, "Choose another type, or keep the cache on the host.")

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
        tokens = (special or [0])[: self.settings.call_size]
        entries = np.array(
            [(token, at, 0, at == len(tokens) - 1) for at, token in enumerate(tokens)], np.int32
        )
        self.model.library.set_guard("each_node_alone", not self._dirty)  # a dirty run repeats a clean one
        try:
            self.decode(entries)
        finally:
            self.model.library.set_guard("each_node_alone", False)

    def _on_node(self, tensor: int, asking: bool, _: int) -> bool:
        if self.hook is None or not self._armed or self._hook_error:
            return not asking
        try:
            if asking:
                return self.hook.ask(tensor)
            self.hook.computed(tensor)
        except BaseException as error:  # it cannot unwind through C, so `decode` raises it
            self._hook_error = error
        return not asking

    def clear(self) -> None:
        self._api.pr_clear(self.handle)

    def script(self, chunks: int) -> Sequence[Step]:
        if self.settings.cache_op != "traffic":
            return script(self.settings, chunks)
        can = CacheCan(self._api.pr_cache_can(self.handle))
        return script(self.settings, chunks, can)

    def has_saved(self, sequence: int) -> bool:
        return sequence in self._saved

    def _through_file(self, edit: Edit) -> bool:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            if edit.action == "load":
                file.write(self._saved[edit.argument])
            done = self._api.pr_state_file(
                self.handle, edit.sequence, os.fsencode(file.name), edit.action == "save"
            )
            if edit.action == "save":
                self._saved[edit.sequence] = file.read()
        return bool(done)

    def _through_memory(self, edit: Edit) -> bool:
        place = (self.handle, edit.sequence, edit.form.encode())
        if edit.action == "load":
            state = self._saved[edit.argument]
            return bool(self._api.pr_load_state(*place, state, len(state)))
        buffer = c.create_string_buffer(self._api.pr_save_state(*place, None, 0))
        self._saved[edit.sequence] = buffer[: self._api.pr_save_state(*place, buffer, len(buffer))]  # type: ignore[assignment]
        return bool(self._saved[edit.sequence])

    def edit(self, edit: Edit) -> None:
        start = log.mark()
        if edit.action in ("save", "load"):
            done = self._through_file(edit) if edit.form == "file" else self._through_memory(edit)
        else:
            span = (edit.start, edit.stop)
            done = self._api.pr_edit(self.handle, edit.action.encode(), edit.sequence, edit.argument, *span)
        self._refuse_failed_work(start)
        if not done and edit.action == "confirm":
            raise ComputeFailure("its cache reports other positions of a sequence than it was left with")
        if not done:
            raise Unsupported(
                "setting",
                f"the engine cannot {edit.action} this model's cache",
                "Choose another cache_op, or drop it.",
            )

    def decode(self, entries: Array, number: int = 0, wait: bool = True) -> None:
        """Each entry is a token, its position, its sequence, and whether its logits are wanted."""
        if self.hook and self._armed:
            self.hook.begin_call(number)
        start = log.mark()
        status = self._api.pr_decode(self.handle, entries.ctypes.data, len(entries), wait)
        if error := self._hook_error:
            self._hook_error = None
            raise error
        if status in _OUT_OF_ROOM:
            said = log.reason(log.since(start))
            raise log.error(said, f"the engine has no room for this batch: {said}", "Use a smaller one.")
        self._refuse_failed_work(start)
        if status:
            raise ComputeFailure(f"decoding failed with status {status}")

    def logits(self) -> int:
        """The address of the last call's logits, valid until the next call."""
        start = log.mark()
        address: int = self._api.pr_logits(self.handle)
        self._refuse_failed_work(start)
        return address

    def _refuse_failed_work(self, start: int) -> None:
        """After each call that may wait for the device."""
        if not (failure := log.failed_command_buffer(log.since(start))):
            return
        if "OutOfMemory" in failure:
            raise OutOfMemory(f"the GPU ran out of memory: {failure}. Use a smaller context or batch.")
        raise ComputeFailure(failure)

    def close(self) -> None:
        self._api.pr_close_context(self.handle)
