"""Results that --json wrote."""

from pathlib import Path

from pplreg.core.result import Result
from pplreg.store import documents, migration
from pplreg.store.files import read_text

MAX_RESULT_BYTES = 1 << 30


def load_result(name: str | Path) -> Result:
    path, remedy = Path(name).expanduser(), "Name a file that --json wrote."
    text = read_text(path, "the result", MAX_RESULT_BYTES)
    return documents.parse(text, f"the result {path}", remedy, migration.result, lambda _: Result)
