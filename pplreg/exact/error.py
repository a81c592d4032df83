"""How one op's output differs from another's."""

import numpy as np

from pplreg.core.nodes import NodeError
from pplreg.core.trace import Array


def measure_error(reference: Array, values: Array) -> NodeError | None:
    """Compare two outputs, as [row, column]. None if they are equal."""
    with np.errstate(all="ignore"):
        same = (values == reference) | (np.isnan(values) & np.isnan(reference))
        if same.all():
            return None
        gap = np.nan_to_num(np.where(same, 0, values - reference), nan=1e15, posinf=1e15, neginf=-1e15)
        reference = np.nan_to_num(reference, nan=0, posinf=0, neginf=0)
        wrong = np.einsum("ij,ij->i", gap, gap).astype(np.float64)
        size = np.einsum("ij,ij->i", reference, reference).astype(np.float64)
        along = np.einsum("ij,ij->i", gap, reference).astype(np.float64)
    # Rows count alike, or one huge activation would hide all else; rows near zero are given a floor.
    used = (size > 0) | (wrong > 0)
    size = np.maximum(size, 0.01 * np.median(size[used]) + 1e-30)
    large = np.abs(gap) >= 0.01 * np.abs(gap).max()
    rows, columns = np.flatnonzero(large.any(axis=1)), np.flatnonzero(large.any(axis=0))
    return NodeError(
        overall=float(np.sqrt((wrong / size)[used].mean())),
        worst_row=float(np.sqrt((wrong / size).max())),
        gain=float((along / size)[used].mean()),
        rows=(int(rows[0]), int(rows[-1])),
        columns=(int(columns[0]), int(columns[-1])),
        count=int(large.sum()),
    )
