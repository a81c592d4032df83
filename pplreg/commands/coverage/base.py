"""The sources that the tested checkout is held against."""

import filecmp
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pplreg.checks.lookup import StoredBaselines
from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.engine.build import discovery, trees
from pplreg.engine.build.discovery import Sources
from pplreg.runner.runner import Runner


@dataclass(frozen=True)
class Base:
    name: str
    tree: Path
    changed_files: Sequence[str] = ()  # also those outside the engine, where git can tell


def _of_commit(sources: Sources, commit: str | None, name: str) -> Base | None:
    if not (commit and sources.commit and (commit := trees.resolve(sources.checkout, commit))):
        return None
    tree, command = trees.exported(sources.checkout, commit), ("diff", "--name-only", "--no-renames", "-z")
    committed = discovery.git(sources.checkout, *command, commit, sources.commit, "--") or ""
    paths = {*committed.split("\0")[:-1], *sources.edited}
    restored, _, _ = filecmp.cmpfiles(tree, sources.tree, paths, shallow=False)
    return Base(name, tree, sorted(paths - set(restored)))


def base_of(runner: Runner, cases: Sequence[Case], built_in_suite: bool) -> Base | None:
    options, tested, against = runner.options, runner.engines.tested, runner.engines.against
    if not (sources := tested.build.sources):
        return None
    if against:
        build = against.build
        return (
            Base(build.name, build.sources.tree)
            if build.sources
            else _of_commit(sources, build.commit, build.name)
        )
    with suppress(PplregError):  # each case reports what is wrong with its own baseline
        stored = StoredBaselines(options.baselines, built_in_suite, options.strict)
        if (engine := stored.engine(tested.platform, cases)) and not engine.dirty:
            return _of_commit(sources, engine.commit, f"the baselines' commit {str(engine.commit)[:10]}")
    return None
