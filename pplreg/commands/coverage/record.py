"""From the signs that the cases reached to the record that a result keeps."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pplreg.core.changes import ChangedFile, ChangedKernel, ChangedLine, KernelState
from pplreg.engine.coverage.diff import Edit
from pplreg.engine.coverage.sought import Sought, op_named_in
from pplreg.exact.table import DEFINITIONS


class Advice:
    """What else could test a kernel, as far as its name tells its op."""

    def __init__(self, tree: Path) -> None:
        self._tree = tree
        self._graphs = "".join(path.read_text(errors="replace") for path in (tree / "src").rglob("*.cpp"))

    def __call__(self, kernel: Sought) -> str | None:
        if not (op := op_named_in(kernel.name, self._tree)):
            return None
        if op in DEFINITIONS or f"ggml_{op.lower()}(" in self._graphs:
            return f"Try pplreg explore, or test-backend-ops -o {op}"
        return f"No text model uses it; try test-backend-ops -o {op}"


def kernels(
    sought: Sequence[Sought], reached: Mapping[str, set[str]], obstacle: str | None, tree: Path
) -> list[ChangedKernel]:
    seen, advice, found = set[str]().union(*reached.values()), Advice(tree), []
    for each in sought:
        signs = each.signs
        cases = [name for name, own in reached.items() if own & signs]
        state: KernelState = each.obstacle or ("ran" if cases else "unseen" if obstacle else "not-run")
        remark = obstacle or advice(each)
        found.append(
            ChangedKernel(
                name=each.name,
                file=each.file,
                state=state,
                cases=cases,
                missed_lines=[
                    f"{path}:{line}" for (path, line), own in sorted(each.lines.items()) if not own & seen
                ],
                instances=len(each.instances) or 1,
                instances_run=sum(bool(own & seen) for own in each.instances),
                remark=each.remark or (None if cases else remark),
            )
        )
    return found


def files(
    edits: Sequence[Edit], others: Sequence[str], sought: Sequence[Sought], seen: set[str]
) -> list[ChangedFile]:
    ran: dict[tuple[str, int], bool] = {}
    for place, signs in (pair for each in sought for pair in each.lines.items()):
        ran[place] = ran.get(place, False) or bool(signs & seen)

    def lines(edit: Edit) -> list[ChangedLine]:
        numbers = {touch.number for touch in edit.touches if not touch.deletion}
        numbers |= {number for path, number in ran if path == edit.path}
        return [
            ChangedLine(number=number, text=edit.new.lines[number - 1], ran=ran.get((edit.path, number)))
            for number in sorted(numbers)
        ]

    by_path = {edit.path: lines(edit) if edit.is_kernel_code else [] for edit in edits}
    return [
        ChangedFile(path=path, lines=by_path.get(path, [])) for path in dict.fromkeys((*by_path, *others))
    ]
