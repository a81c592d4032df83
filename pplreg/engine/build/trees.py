"""Copies of source trees in the cache: of a commit, and the one that pplreg builds from."""

import filecmp
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from pplreg.core.errors import PplregError
from pplreg.engine.build import discovery
from pplreg.store.files import cache_dir
from pplreg.store.seals import made_and_sealed

_NOT_BUILT = ("models", "media", "docs")  # large, and no part of any library


def resolve(repository: Path, ref: str) -> str | None:
    return discovery.git(
        repository, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}"
    )


def exported(repository: Path, commit: str) -> Path:
    def export(target: Path) -> None:
        command = [
            "git",
            "-C",
            str(repository),
            "archive",
            commit,
            "--",
            ".",
            *(f":!{x}" for x in _NOT_BUILT),
        ]
        with tempfile.TemporaryFile(dir=target.parent) as packed:
            done = subprocess.run(command, stdout=packed, stderr=subprocess.PIPE, text=True)
            if done.returncode:
                raise PplregError(
                    f"cannot check out {commit}: {done.stderr.strip()}. Fetch that commit first."
                )
            packed.seek(0)
            with tarfile.open(fileobj=packed) as archive:
                archive.extractall(target, filter="data")

    return made_and_sealed(cache_dir("refs") / f"source-{commit[:12]}", export)


def files_of(tree: Path) -> list[Path]:
    """Without hidden folders, and without builds and environments that live inside it."""
    found = []
    for folder, folders, names in os.walk(tree):
        here = Path(folder)
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".")
            and not (here == tree and name in _NOT_BUILT)
            and not any((here / name / sign).exists() for sign in ("CMakeCache.txt", "pyvenv.cfg"))
            and name != "node_modules"
        ]
        paths = (here / name for name in names if name != ".git" and not name.endswith(".gguf"))
        found += [path.relative_to(tree) for path in paths if path.is_file()]
    return sorted(found)


def mirror(source: Path, target: Path) -> None:
    """Only the files that differ are written, so the build system compiles only those again."""
    wanted = files_of(source)
    for path in set(files_of(target)) - set(wanted):
        (target / path).unlink()
    for path in wanted:
        if not (target / path).is_file() or not filecmp.cmp(source / path, target / path, shallow=False):
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            (target / path).unlink(missing_ok=True)
            shutil.copy(source / path, target / path)
