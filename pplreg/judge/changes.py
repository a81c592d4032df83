"""Joins what several runs saw of one change."""

from collections.abc import Sequence

from pplreg.core.changes import ChangedFile, ChangedKernel, Changes, KernelState

_BEST_FIRST: tuple[KernelState, ...] = ("ran", "unseen", "not-run", "not-built")


def _kernel(views: Sequence[ChangedKernel]) -> ChangedKernel:
    best = min(views, key=lambda view: (_BEST_FIRST.index(view.state), -view.instances_run))
    traced = [view for view in views if view.state in ("ran", "not-run")]
    missed = [line for line in best.missed_lines if all(line in view.missed_lines for view in traced)]
    cases = list(dict.fromkeys(name for view in views for name in view.cases))
    return best.model_copy(update={"cases": cases, "missed_lines": missed})


def _file(views: Sequence[ChangedFile]) -> ChangedFile:
    lines = sorted(
        (line for view in views for line in view.lines), key=lambda line: (bool(line.ran), line.ran is False)
    )
    best = {line.number: line for line in lines}
    return ChangedFile(path=views[0].path, lines=[best[number] for number in sorted(best)])


def merged(parts: Sequence[Changes | None]) -> Changes | None:
    """Of shards, or of platforms. What any of them ran has run."""
    if not (known := [part for part in parts if part]):
        return None
    kernels: dict[str, list[ChangedKernel]] = {}
    files: dict[str, list[ChangedFile]] = {}
    for part in known:
        for kernel in part.kernels:
            kernels.setdefault(kernel.name, []).append(kernel)
        for file in part.files:
            files.setdefault(file.path, []).append(file)
    sanitized = [part.sanitized for part in known]
    update = {
        "kernels": [_kernel(views) for views in kernels.values()],
        "files": [_file(views) for views in files.values()],
        "added_cases": [name for part in known for name in part.added_cases],
        "no_longer_run": list(dict.fromkeys(name for part in known for name in part.no_longer_run)),
        "sanitized": None if None in sanitized else [name for some in sanitized for name in some or ()],
        "seconds": sum(part.seconds for part in known),
    }
    return known[0].model_copy(update=update) if len(known) > 1 else known[0]
