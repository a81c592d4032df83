"""Rebuilds wiki.test.raw from the hub's rows. Usage: python wikitext.py DATASET TARGET"""

import os
import sys
from collections.abc import Iterable
from pathlib import Path


def join_rows(rows: Iterable[str]) -> str:
    """The hub keeps each line with its newline, but a blank line (a space and a newline) as nothing."""
    return "".join(row or " \n" for row in rows)


if __name__ == "__main__":
    from datasets import load_dataset

    print("imported", flush=True)  # the caller's clock starts here
    try:
        # Left to itself, it would fetch the other splits too, and then miss them.
        only = {"data_files": {"test": "wikitext-2-raw-v1/test-*"}, "verification_mode": "no_checks"}
        rows = load_dataset(sys.argv[1], "wikitext-2-raw-v1", split="test", **only)["text"]
    except Exception as error:  # the caller shows this line in place of a traceback
        # `datasets` first lists the local places that it tried; the hub's answer follows "either:".
        print(
            str(error).rpartition("either: ")[2].partition(". ")[0].partition(os.linesep)[0][:200]
            or repr(error)
        )
        sys.exit(1)
    Path(sys.argv[2]).write_bytes(join_rows(rows).encode())
