"""The entry point: parse, run, and turn whatever happens into an exit code."""

import sys
from collections.abc import Sequence

from pplreg.cli import interrupts, outputs, streams
from pplreg.cli.parser import make_parser
from pplreg.core.errors import PplregError


def _fail(error: BaseException) -> int:
    from pplreg.core.result import exit_code

    match error:
        case BrokenPipeError():
            streams.silence(sys.stdout)
        case KeyboardInterrupt():
            print("pplreg: interrupted", file=sys.stderr)
        case PplregError():
            print(f"pplreg: error: {error}", file=sys.stderr)
        case OSError():
            print(f"pplreg: error: {error}. Check that path's permissions and free space.", file=sys.stderr)
        case _:  # Python's own exit code is 1, which `git bisect run` would read as a bad commit
            sys.excepthook(*sys.exc_info())
            print("pplreg: this is a bug in pplreg; please report it with the lines above", file=sys.stderr)
    return exit_code(error)


def main(arguments: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else arguments
    with streams.guarded(), outputs.old_reports_set_aside(words):
        return _main(words)


def _main(words: Sequence[str]) -> int:
    parser = make_parser()
    parsed = parser.parse_args(words)
    for word in words:
        if any("\ud800" <= char <= "\udfff" for char in word):  # it could not be stored in a result
            parser.error(f"{word!a} is not valid UTF-8. Rename it, or use a link.")
    if parsed.version:
        from importlib.metadata import version

        print(f"pplreg {version('pplreg')}")
        return 0
    if parsed.command is None:
        parser.print_help(sys.stderr)
        return 2
    interrupts.catch()
    try:
        from pplreg.cli.commands import run

        return run(parsed)
    except (Exception, KeyboardInterrupt) as error:
        return _fail(error)
