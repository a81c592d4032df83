"""Refuses libraries that are older than their sources: an edited but unbuilt kernel must never pass."""

from collections.abc import Iterator
from pathlib import Path

from pplreg.core.backends import GPU_BACKENDS
from pplreg.core.errors import PplregError
from pplreg.engine.build.discovery import Build, library_name

_HEADERS = {".h", ".hpp", ".inc"}
_SOURCES = _HEADERS | {".c", ".cpp", ".cu", ".cuh", ".m", ".mm", ".metal", ".comp", ".glsl", ".cl", ".wgsl"}


def _sources(checkout: Path) -> Iterator[Path]:
    for folder in ("src", "include", "ggml/src", "ggml/include"):
        yield from (
            path for path in (checkout / folder).rglob("*") if path.suffix in _SOURCES and path.is_file()
        )


def _libraries_made_from(source: Path, built: dict[str, int]) -> list[str]:
    """The libraries of which at least one is linked again when this file changes."""
    if source.parts[0] != "ggml":
        return ["llama"]
    if len(source.parts) > 3 and source.parts[2].startswith("ggml-"):
        folder = source.parts[2]
        others = (
            f"ggml-{each.library}" for each in GPU_BACKENDS.values() if f"ggml-{each.sources}" == folder
        )
        backends = (folder, *others)
        return [name for name in built if name.startswith(backends)]
    return list(built) if source.suffix in _HEADERS else ["ggml-base", "ggml"]


def refuse_stale(build: Build) -> None:
    if build.source is None:
        return
    built = {library_name(path): path.stat().st_mtime_ns for path in build.all_libraries()}
    for path in _sources(build.source):
        names = _libraries_made_from(path.relative_to(build.source), built)
        if names and path.stat().st_mtime_ns > max(built[name] for name in names):
            raise PplregError(
                f"{path} is newer than lib{names[0]}, so the build does not hold that edit. "
                "Rebuild it, or pass --build."
            )
