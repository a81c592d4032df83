"""The sources that the tested checkout is held against."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pplreg.checks.lookup import StoredBaselines
from pplreg.commands.workspace import Workspace
from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.engine.build import discovery, trees


@dataclass(frozen=True)
class Base:
    name: str
    tree: Path
    changed_files: Sequence[str] = ()  # also those outside the engine, where git can tell


def _of_commit(checkout: Path, commit: str | None, name: str) -> Base | None:
    if not (commit and (checkout / ".git").exists() and (commit := trees.resolve(checkout, commit))):
        return None
    differing = discovery.git(checkout, "diff", "--name-only", "--no-renames", "-z", commit, "--") or ""
    return Base(name, trees.exported(checkout, commit), [path for path in differing.split("\0") if path])


def base_of(workspace: Workspace, cases: Sequence[Case], built_in_suite: bool) -> Base | None:
    options, tested, against = workspace.options, workspace.engines.tested, workspace.engines.against
    if not (checkout := tested.build.source):
        return None
    if against:
        build = against.build
        return (
            Base(build.name, build.source) if build.source else _of_commit(checkout, build.commit, build.name)
        )
    with suppress(PplregError):  # each case reports what is wrong with its own baseline
        stored = StoredBaselines(options.baselines, built_in_suite, options.strict)
        if (engine := stored.engine(tested.platform, cases)) and not engine.dirty:
            return _of_commit(checkout, engine.commit, f"the baselines' commit {str(engine.commit)[:10]}")
    return None
