"""The files of one finding: a suite that replays it, its model, and a report for llama.cpp's maintainers."""

import json
import os
import re
import shutil
from pathlib import Path

from pplreg.commands.explore.bench import Bench
from pplreg.core.case import Case
from pplreg.inputs.zoo.space import Choice, keys_of
from pplreg.store.files import key_of, make_whole, shipped, write_together

TEXT = "sample.txt"


def name_of(choice: Choice, cause: str) -> str:
    """The same for the same finding, so that a second search replaces its files."""
    words = re.sub(r"[^a-z0-9]+", "-", f"{choice['model']} {choice.get('quantize', '')}".lower()).strip("-")
    return f"{words}-{key_of(dict(choice), cause)[:6]}"


def write_suite(path: Path, choice: Choice, cause: str) -> None:
    keys = {
        "id": path.stem.removesuffix(".draft"),
        "purpose": f"Found by pplreg explore: {cause}",
        **keys_of(choice),
    }
    lines = ["format = 1", "", "[[case]]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
    write_together({path: "\n".join([*lines, ""]).encode()})


def write_model(path: Path, case: Case, bench: Bench) -> None:
    """With its adapter, so that llama.cpp's own tools can run it."""
    with bench.preparer() as (prepare, _):
        model = prepare.model(case)
        make_whole(path, lambda target: shutil.copyfile(model.path, target))
        if adapter := model.adapter:
            make_whole(path.with_suffix(".lora.gguf"), lambda target: shutil.copyfile(adapter.path, target))


def write_text(folder: Path) -> str:
    """The name of the text that the cases score. Another file of that name is the user's, and stays."""
    path, text = folder / TEXT, (shipped("data") / TEXT).read_bytes()
    if os.path.lexists(path) and not (path.is_file() and path.read_bytes() == text):
        path = path.with_stem(f"{path.stem}-{key_of(text)[:6]}")
    write_together({path: text})
    return path.name
