"""Copies of source trees in the cache: of a commit, of a checkout, and the one that pplreg builds from."""

import filecmp
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from pplreg.core.errors import PplregError
from pplreg.engine.build import discovery
from pplreg.engine.build.discovery import Sources
from pplreg.store.files import cache_dir, cache_root, digest_of, key_of, locked, made_once, mark_as_used
from pplreg.store.seals import made_and_sealed

_NOT_BUILT = ("models", "media", "docs")  # large, and no part of any library
_LARGEST_SOURCE = 32 << 20  # saved logits and data sets lie in checkouts too
ENGINE_FOLDERS = ("src", "include", "ggml", "cmake")
BUILD_SCRIPT = re.compile(r"(^|/)CMakeLists\.txt$|\.(cmake|in)$")


def resolve(repository: Path, ref: str) -> str | None:
    return discovery.git(
        repository, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}"
    )


def merge_base(sources: Sources, commit: str, ref: str) -> str:
    """The newest commit of `ref` that the sources hold."""
    heads = filter(None, (sources.commit or "HEAD", sources.merging))
    if base := discovery.git(sources.checkout, "merge-base", commit, *heads):
        return base
    if discovery.git(sources.checkout, "rev-parse", "--is-shallow-repository") == "true":
        cause = f"this shallow clone lacks the merge base of {ref} and HEAD. Run `git fetch --unshallow`"
    else:
        cause = f"{ref} and HEAD have no common ancestor, so no merge base. Name another ref"
    raise PplregError(f"{cause}, or pass --no-merge-base to compare with {ref} itself.")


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

    return made_and_sealed(cache_dir("refs") / f"source-{commit[:12]}", export).resolve()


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
            and here / name != cache_root()
        ]
        paths = (here / name for name in names if name != ".git" and not name.endswith(".gguf"))
        found += [x.relative_to(tree) for x in paths if x.is_file() and x.stat().st_size <= _LARGEST_SOURCE]
    return sorted(found)


def content(tree: Path, only: re.Pattern[str] | None = None) -> str:
    paths = (path for path in files_of(tree) if not only or only.search(path.as_posix()))
    return key_of([(path, digest_of(tree / path)) for path in paths])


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
    mark_as_used(target)


def kept(kind: str, key: str, make: Callable[[Path], object]) -> Path:
    path = made_once(cache_dir("builds") / f"{kind}-{key}", make)
    mark_as_used(path)  # a copy has the time of its original
    return path.resolve()


def _as_git_has_it(checkout: Path) -> Sources:
    if not ((checkout / ".git").exists() and (commit := resolve(checkout, "HEAD"))):
        return Sources(checkout, checkout)
    git = partial(discovery.git, checkout)
    status = git("status", "--porcelain", "-z", "--branch", "--no-renames", "--untracked-files=all") or ""
    # llama.cpp globs its sources, so it builds untracked ones too.
    edited = tuple(
        line[3:]
        for line in status.split("\0")[1:-1]
        if not line.startswith("??") or line[3:].partition("/")[0] in ENGINE_FOLDERS
    )
    branch = git("branch", "--show-current") or None
    return Sources(checkout, checkout, commit, branch, resolve(checkout, "MERGE_HEAD"), edited)


def snapshot(checkout: Path) -> Sources:
    discovery.refuse_unsupported(checkout)
    latest = cache_dir("builds") / f"latest-{key_of(checkout)}"
    with locked(latest):
        before = _as_git_has_it(checkout)
        mirror(checkout, latest)
        if _as_git_has_it(checkout) != before:
            raise PplregError(f"{checkout} changed while it was being copied. Run the command again.")
        return replace(before, tree=kept("sources", content(latest), partial(shutil.copytree, latest)))
