"""Runs the engine's quantizer."""

import ctypes as c
import os
import re

from pplreg.core.errors import PplregError, Unsupported
from pplreg.core.models import Quantizing
from pplreg.engine.child import log
from pplreg.engine.child.library import Importance, Library, QuantizeOptions

_SIZES_DO_NOT_FIT = re.compile(r"no tensor type fallback|invalid \S+block_size")
# Types that llama-quantize reaches only with --tensor-type.
_BY_TENSOR_TYPE = ("NVFP4", "F8_E4M3")


def quantize(library: Library, task: Quantizing, threads: int) -> None:
    api, by_tensor = library.api, task.file_type in _BY_TENSOR_TYPE
    entries = [
        Importance(name.encode(), data.ctypes.data, data.size) for name, data in task.importances.items()
    ]
    options = QuantizeOptions(
        file_type=api.pr_file_type(b"Q8_0" if by_tensor else task.file_type.encode()),
        matrix_type=api.pr_tensor_type(task.file_type.lower().encode()) if by_tensor else -1,
        exact_embedding=task.exact_embedding,
        pure=task.pure,
        threads=threads,
        importances=(Importance * (len(entries) + 1))(*entries) if entries else None,
    )
    if options.file_type < 0 or (by_tensor and options.matrix_type < 0):
        raise PplregError(f"the bundled engine has no weight type {task.file_type}. Choose another.")
    start = log.mark()
    if api.pr_quantize(os.fsencode(task.source), os.fsencode(task.target), c.byref(options)):
        cause = f"cannot quantize to {task.file_type}: {log.reason(log.since(start))}"
        if _SIZES_DO_NOT_FIT.search(cause):
            raise Unsupported("setting", cause, "Choose another type.")
        raise PplregError(f"{cause}. Check the type, the importance matrix and the free space of the cache.")
