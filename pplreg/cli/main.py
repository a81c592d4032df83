"""The entry point: parse, run, and turn whatever happens into an exit code."""

import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from pplreg.cli import outputs, streams
from pplreg.cli.parser import make_parser
from pplreg.core.errors import PplregError

_INTERRUPTED = 130
_UNWIND_SECONDS = 1.5


def _fail(message: str, code: int) -> int:
    print(f"pplreg: {message}", file=sys.stderr)
    return code


def _interrupt(*_: object) -> None:
    """Unwind, but do not wait for a library's download threads. Every write is atomic, so leaving is safe."""

    def leave() -> None:
        with suppress(OSError):
            os.write(2, b"\x1b[?25h" if os.isatty(2) else b"")  # the status line hid the cursor
        os._exit(_INTERRUPTED)

    deadline = threading.Timer(_UNWIND_SECONDS, leave)
    deadline.daemon = True
    deadline.start()
    raise KeyboardInterrupt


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
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt)
    try:
        from pplreg.cli.commands import run

        return run(parsed)
    except PplregError as error:
        return _fail(f"error: {error}", error.exit_code)
    except KeyboardInterrupt:
        return _fail("interrupted", _INTERRUPTED)
    except BrokenPipeError:
        streams.silence(sys.stdout)
        return streams.BROKEN_PIPE
    except OSError as error:
        return _fail(f"error: {error}. Check that path's permissions and free space.", PplregError.exit_code)
    except Exception:
        # Python's own exit code is 1, which `git bisect run` would read as a bad commit.
        sys.excepthook(*sys.exc_info())
        return _fail("this is a bug in pplreg; please report it with the lines above", PplregError.exit_code)
