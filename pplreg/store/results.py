"""Results that --json wrote."""

from pathlib import Path

from pplreg.core.result import FORMAT, Result
from pplreg.store.documents import read_record

MAX_RESULT_BYTES = 1 << 30


def load_result(path: str | Path) -> Result:
    remedy = "Name a file that --json wrote."
    return read_record(Result, Path(path).expanduser(), "the result", FORMAT, MAX_RESULT_BYTES, remedy)
