"""Starts a suite for a team's own models."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from pplreg.core.errors import UsageError
from pplreg.inputs import models
from pplreg.inputs.identity import model_facts
from pplreg.inputs.suite import as_toml, single_case
from pplreg.store.files import write_together

_TEMPLATE = """\
format = 1

[models]
{models}

[defaults]
corpus = "wikitext-2"
offline_corpus = "sample"
{quantize}ctx_size = 512
batch_size = 512
chunks = 2

# A whole chunk at once. It is also held against flash attention flipped and, on a GPU, against the CPU.
[[case]]
id = "{{model}}"
matrix.model = {names}

# Token by token, and in small batches: other kernels than those above.
[[case]]
id = "{{model}}-step{{step}}"
ctx_size = 160
chunks = 1
parity = ["cpu", "whole-chunk"]
matrix.model = {names}
matrix.step = [1, 4]
"""


def _address(name: str, folder: Path) -> str:
    if not models.is_local(name):
        return name
    path = Path(name).expanduser()
    if not path.is_dir():
        model_facts(path)  # refuses what is no model
    return str(path) if path.is_absolute() else os.path.relpath(path, folder)


def init(names: Sequence[str], quantize: str | None, path: Path) -> str:
    """Write the suite, and return what to do next."""
    if path.exists():
        raise UsageError(f"{path} exists. Name another file with -o.")
    aliases: dict[str, str] = {}
    for name in dict.fromkeys(names):
        (case,) = single_case(name, quantize=quantize).cases
        alias = models.short_name(name).lower()
        aliases[f"{alias}-{len(aliases) + 1}" if alias in aliases else alias] = _address(
            name, path.absolute().parent
        )
    text = _TEMPLATE.format(
        models="\n".join(f"{as_toml(alias)} = {as_toml(address)}" for alias, address in aliases.items()),
        quantize=f"quantize = {as_toml(case.quantize)}\n" if quantize else "",
        names=as_toml(list(aliases)),
    )
    write_together({path: text.encode()})
    suite = shlex.quote(str(path))
    return (
        f"wrote {path}\non code that you trust:  pplreg refresh --suite {suite}\n"
        f"after a change:          pplreg check --suite {suite}"
    )
