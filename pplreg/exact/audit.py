"""Holds one op's output against its reference."""

import numpy as np

from pplreg.core.nodes import NodeError
from pplreg.core.trace import Array
from pplreg.exact.call import Call, Operand
from pplreg.exact.error import measure_error
from pplreg.exact.table import DEFINITIONS, STORING

_COARSEST_MARGIN = 2  # other blocks, or another rounding of their scales, err a little more or less
_LOWEST = -1e37  # a kernel may write the lowest float in place of minus infinity


def is_defined(op: str, output_type: str) -> bool:
    return op in DEFINITIONS and output_type in STORING


def _error(reference: Array, values: Array) -> NodeError | None:
    undefined = np.isnan(reference)
    reference, values = (
        np.where(undefined, 0, np.where(side < _LOWEST, -np.inf, side)).reshape(-1, reference.shape[-1])
        for side in (reference, values.reshape(reference.shape))
    )
    return measure_error(reference, values)


def audit(call: Call, output: Operand) -> tuple[NodeError | None, float]:
    """The op's error, and the most that rounding explains on these inputs."""
    definition = DEFINITIONS[call.op]
    with np.errstate(all="ignore"):
        reference = definition.reference(call)
        allowed = max(definition.rounding, STORING[call.type])
        if (rounded := definition.coarsest(call)) and (
            sound := _error(reference, definition.reference(rounded))
        ):
            allowed += _COARSEST_MARGIN * sound.overall
        return _error(reference, definition.observed(call, output)), allowed
