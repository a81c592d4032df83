"""Writes the report files that were asked for."""

from importlib import import_module
from pathlib import Path

from pplreg.core.errors import PplregError
from pplreg.core.result import Result
from pplreg.store.files import write_together

# Each format's module and function, imported only when it is asked for.
_RENDERERS = {
    "text": ("terminal", "render"),
    "markdown": ("markdown", "render"),
    "junit": ("junit", "render"),
    "html": ("html", "render"),
    "chunks_csv": ("tables", "chunks_csv"),
    "tokens_csv": ("tables", "tokens_csv"),
}
KINDS = ("json", *_RENDERERS)


def render(result: Result, kind: str) -> str:
    if kind == "json":
        return result.to_json()
    module, function = _RENDERERS[kind]
    text: str = getattr(import_module(f"pplreg.report.{module}"), function)(result)
    return text


def save(result: Result, paths: dict[str, Path]) -> list[PplregError]:
    """Write all that can be written, and return what stopped the others."""
    errors = []
    for kind, path in paths.items():
        try:
            write_together({path: render(result, kind).encode(errors="backslashreplace")})
        except PplregError as error:
            errors.append(error)
    return errors
