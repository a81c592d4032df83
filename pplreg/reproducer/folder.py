"""The folder of one failure: its model, its case, whatever shows it, and a page for an issue of llama.cpp."""

import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pplreg.checks.trial import Trial
from pplreg.core.case import Case
from pplreg.core.errors import UsageError
from pplreg.core.exhibit import Exhibit
from pplreg.core.outcomes import Outcome
from pplreg.core.result import CaseResult, Result
from pplreg.engine.native import SCRATCH_GUARD
from pplreg.inputs.suite import as_suite_file
from pplreg.report import issue
from pplreg.reproducer import calls, op, perplexity
from pplreg.reproducer.scene import ADAPTER, MODEL, TEXT, Scene
from pplreg.runner.preparation import Preparer
from pplreg.store.files import cache_dir, make_whole, write_together

PAGE, SUITE = "README.md", "case.toml"
_MARK = "# Written by pplreg, which replaces this folder's files when it writes here again.\n"
_OWN = (PAGE, MODEL, ADAPTER, TEXT, op.LINE, "op.c", "op-*.bin", "calls.c", SCRATCH_GUARD.name)

Opening = Callable[[Case], AbstractContextManager[tuple[Trial, Preparer]]]


class Failing(NamedTuple):
    case: Case
    failure: Outcome
    record: CaseResult


def refuse_foreign(folder: Path) -> None:
    is_ours = (suite := folder / SUITE).is_file() and suite.read_bytes().startswith(_MARK.encode())
    if folder.exists() and not is_ours and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists, and pplreg did not write it. Name a new folder with --output.")


def _exhibits(scene: Scene) -> tuple[list[Exhibit], bool]:
    """With whether they are the best to be had. A larger case may let llama-perplexity show the failure."""
    model = scene.trial.prepared.model
    (scene.folder / MODEL).symlink_to(model.path)
    if model.adapter:
        (scene.folder / ADAPTER).symlink_to(model.adapter.path)
    if scene.is_guarded:
        (scene.folder / SCRATCH_GUARD.name).symlink_to(SCRATCH_GUARD)
    by_the_tool, settings = perplexity.exhibit(scene), scene.trial.prepared.case.settings
    whole = by_the_tool or calls.exhibit(scene)
    is_final = by_the_tool or (whole and (settings.step or settings != settings.plain()))
    return [*filter(None, [whole]), *op.exhibits(scene)], bool(is_final)


def _deliver(scene: Scene, run: Result, exhibits: list[Exhibit], folder: Path) -> None:
    case = scene.trial.prepared.case
    (scene.folder / PAGE).write_text(issue.render(run, case, scene.failure, scene.record, exhibits))
    write_together({folder / SUITE: (_MARK + as_suite_file(case)).encode()})
    for old in (path for pattern in _OWN for path in folder.glob(pattern)):
        old.unlink()
    for path in scene.folder.iterdir():
        if path.suffix != ".tmp":  # the states that a program saved
            make_whole(folder / path.name, partial(shutil.copyfile, path))


def write(folder: Path, run: Result, candidates: Iterable[Failing], opened: Opening) -> list[Exhibit]:
    """Of the first candidate whose output plainly differs, or else of the one that shows most."""
    refuse_foreign(folder)
    best: list[Exhibit] | None = None
    for case, failure, record in candidates:
        with (
            tempfile.TemporaryDirectory(dir=cache_dir("scratch")) as scratch,
            opened(case) as (trial, prepare),
        ):
            (draft := Path(scratch, "draft")).mkdir()
            exhibits, is_final = _exhibits(scene := Scene(trial, prepare, failure, record, draft))
            if best is None or len(exhibits) + is_final > len(best):
                _deliver(scene, run, best := exhibits, folder)
        if is_final:
            break
    return best or []
