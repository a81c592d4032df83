"""What changed and whether it ran, in words."""

from collections.abc import Iterator, Sequence

from pplreg.core.changes import ChangedKernel, Changes

_MOST_NAMED, _MOST_REASONS = 4, 3
_LEADS = {"not-run": "Not run", "not-built": "Not in this build", "unseen": "Could not see"}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = _MOST_NAMED) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def extent(kernel: ChangedKernel) -> str:
    instances = f"; {kernel.instances_run} of {kernel.instances} instances"
    return counted(len(kernel.cases), "case") + instances * (kernel.instances_run < kernel.instances)


def files_line(changes: Changes) -> str:
    if not changes.files:
        return f"no file differs from {changes.base}"
    return f"files that differ from {changes.base}: {listed([file.path for file in changes.files], 3)}"


def _left_out(changes: Changes) -> Iterator[str]:
    for state, lead in _LEADS.items():
        groups: dict[str | None, list[str]] = {}
        for kernel in (kernel for kernel in changes.kernels if kernel.state == state):
            groups.setdefault(kernel.remark, []).append(kernel.name)
        if len(groups) > _MOST_REASONS:
            groups = {None: [name for names in groups.values() for name in names]}
        for remark, names in groups.items():
            yield f"{lead}: {listed(names)}." + (
                f" {remark[0].upper()}{remark[1:].rstrip('.')}." if remark else ""
            )


def _no_longer_run(changes: Changes) -> list[str]:
    return [f"The reference runs these, and the branch does not: {listed(changes.no_longer_run, 8)}."] * bool(
        changes.no_longer_run
    )


def lines(changes: Changes) -> list[str]:
    if not changes.kernels:
        return [
            files_line(changes),
            *(["changed: no kernel code that this build compiles."] * bool(changes.files)),
            *_no_longer_run(changes),
        ]
    ran = changes.in_state("ran")
    first = f"changed: {counted(len(changes.kernels), 'kernel')}."
    told = [
        files_line(changes),
        first + f" Ran: {listed([f'{k.name} ({extent(k)})' for k in ran])}." * bool(ran),
    ]
    if ran:
        told.append(
            f"Run by: {listed(list(dict.fromkeys(name for kernel in ran for name in kernel.cases)))}."
        )
    if changes.added_cases:
        told.append(f"Added from the full suite, to reach more of it: {listed(changes.added_cases)}.")
    if missed := list(
        dict.fromkeys(line.rpartition("/")[2] for kernel in ran for line in kernel.missed_lines)
    ):
        told.append(f"Changed lines of those that did not run: {listed(missed)}.")
    if changes.sanitized:
        told.append(f"Under the sanitizers: {listed(changes.sanitized)}.")
    return [*told, *_left_out(changes), *_no_longer_run(changes)]


def summary(changes: Changes | None) -> str | None:
    """For the verdict's line, unless there is nothing to remark."""
    if changes is None:
        return None
    gone = len(changes.no_longer_run)
    parts = (
        _what_ran(changes),
        gone and f"{counted(gone, 'kernel')} of the reference no longer run{'s' * (gone == 1)}",
        changes.sanitized is None and "no sanitizer looked for races, as none is installed",
    )
    return "; ".join(part for part in parts if part) or None


def _what_ran(changes: Changes) -> str | None:
    if changes.all_ran:
        return None
    ran, count = len(changes.in_state("ran")), len(changes.kernels)
    if changes.none_ran:
        return f"none of the changed code {'was seen to run' if changes.in_state('unseen') else 'ran'}"
    if ran == count:
        return "some changed lines did not run"
    verb = "were seen to run" if changes.in_state("unseen") else "ran"
    return f"{ran} of {counted(count, 'changed kernel')} {verb}"


def way_forward(changes: Changes) -> str:
    if changes.demand == "all":
        return "--require-coverage demands that all changed code runs. Add a case for the rest, or drop it."
    cure = "Add a case that reaches it" if changes.in_state("not-run") else "Check a build that has it"
    verb = "was seen to run" if changes.in_state("unseen") else "ran"
    return (
        f"no changed kernel {verb}, so this run says nothing of the change. {cure}, or pass --allow-untested."
    )
