"""`compare` over the precisions of one model, which it makes itself."""

from collections.abc import Sequence
from contextlib import suppress

from pplreg.commands.compare import BrokenReference, Side, measure, result_of
from pplreg.core.errors import PplregError, UsageError
from pplreg.core.models import weight_type
from pplreg.core.result import Result, Rung
from pplreg.inputs.suite import Suite
from pplreg.runner.runner import Runner

DEFAULT_TYPES = ("F32", "BF16", "F16", "Q8_0", "Q6_K", "Q4_K_M", "Q4_0")
DEFAULT_CHUNKS = 16


def _types(names: Sequence[str]) -> list[str]:
    try:
        types = list(dict.fromkeys(weight_type(name) for name in names))
    except ValueError as error:
        raise UsageError(f"--types: {error}") from error
    if len(types) < 2:
        raise UsageError("--types needs at least two types to compare, as in --types F16,Q4_0")
    return types


def _precision(side: Side) -> float:
    """Bits for each weight; half precision keeps three more of a value's than bfloat16."""
    assert side.model is not None
    facts = side.model.facts
    return {"F32": 32.0, "F16": 16.0, "BF16": 15.0}.get(side.rung.type) or min(
        14, 8 * facts.file_bytes / facts.parameters
    )


def ladder(runner: Runner, suite: Suite, type_names: Sequence[str] | None = None) -> Result:
    (case,) = runner.options.cases(suite)
    sides = [
        Side(f"{case.id}-{name.lower()}", Rung(type=name), case.model_copy(update={"quantize": name}))
        for name in _types(type_names or DEFAULT_TYPES)
    ]
    runner.confirm_backend()
    source = runner.prepare.model(case)
    if narrow := set(source.facts.tensor_types) - {"f32", "f16", "bf16"}:
        runner.note(
            f"the model is already quantized ({', '.join(sorted(narrow))}), "
            "so no rung is more precise than that"
        )
    for side in sides:
        try:
            side.model = runner.models.quantized(source, side.rung.type, case.id, case.imatrix)
        except PplregError as error:
            side.fail(error)
    while sound := sorted((side for side in sides if not side.rung.problem), key=_precision, reverse=True):
        with suppress(BrokenReference):  # start again from the next most precise
            measure(runner, case, sound, DEFAULT_CHUNKS)
            break
    return result_of(runner, "ladder", suite, sides)
