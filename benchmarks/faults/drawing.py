"""Shuffles ggml's fix commits, for a sample of bugs that nobody chose. Usage: drawing.py CLONE BACKEND SEED

Take them in the printed order. One qualifies if it made a text model wrong, or made it crash, on the machine
of the benchmark; if it can be put back into the pinned source; and if the benchmark does not have it yet.
"""

import hashlib
import re
import subprocess
import sys

_FILES = {
    "cpu": r"src/(ggml-cpu/(?!arch/(?!x86)|kleidiai|spacemit|amx|cmake|CMake)"
    r"|ggml(-alloc|-backend|-quants)?\.c)",
    "cuda": r"src/ggml-cuda(/(?!vendors|CMake)|\.cu)",
}
_OF_NO_RUN = r"warn|build|compil|typo|cmake|comment|\bci\b"


def fixes(clone: str, backend: str, seed: int) -> list[str]:
    """Since June 2024, each once, though a clone may hold it on several branches."""
    command = ["git", "-C", clone, "log", "--all", "--since=2024-06-01", "--format=%x00%h %s"]
    command += ["--name-only", "--no-renames"]
    found = {}
    for entry in subprocess.check_output(command, text=True).split("\0")[1:]:
        title, *files = entry.strip().splitlines()
        number = re.search(r"\(llama/(\d+)\)", title)
        is_fix = re.search(r"\bfix", title, re.IGNORECASE) and not re.search(_OF_NO_RUN, title, re.IGNORECASE)
        if number and is_fix and any(re.match(_FILES[backend], file) for file in files):
            found[hashlib.sha256(f"{seed} {number[1]}".encode()).hexdigest()] = title
    return [found[key] for key in sorted(found)]


if __name__ == "__main__":
    print("\n".join(fixes(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
