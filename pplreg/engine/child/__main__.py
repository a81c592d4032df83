"""Serves the supervisor's calls. Usage: python -m pplreg.engine.child CHANNEL_FD LIFELINE_FD"""

import gc
import os
import resource
import select
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from pplreg.core.errors import OutOfMemory, PplregError
from pplreg.engine.child import log
from pplreg.engine.child.context import ComputeFailure
from pplreg.engine.child.session import Session
from pplreg.engine.protocol import Message

_HEARTBEAT_SECONDS = 0.25


class Server:
    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self._sending = threading.Lock()
        self._session: Session | None = None
        self._quantizing = False

    def send(self, kind: Message, value: object) -> None:
        with self._sending:
            self._channel.send((kind, value))

    def report_progress(self) -> None:
        last = None
        while not threading.Event().wait(_HEARTBEAT_SECONDS):
            if session := self._session:
                # Only the log shows the quantizer's progress; elsewhere a stuck kernel might fill it.
                now = (session.beats, session.library.api.pr_heartbeats(), self._quantizing and log.mark())
                if now != last or session.waiting:
                    self.send("alive", None)
                last = now

    def serve(self) -> None:
        while True:
            method, arguments, options = self._channel.recv()
            if method == "exit":
                return
            self._quantizing = method == "quantize"
            try:
                if self._session is None:
                    self._session = Session(arguments[0], self.send)
                    self.send("result", None)
                else:
                    self.send("result", getattr(self._session, method)(*arguments, **options))
            except PplregError as error:
                self.send("error", error)
            except OSError as error:
                self.send("error", PplregError(str(error)))
            except ComputeFailure as error:
                self.send("fault", str(error))
            except MemoryError:
                self.send(
                    "error",
                    OutOfMemory("the engine's process ran out of memory. Use a smaller context or batch."),
                )
            except Exception as error:  # dying of it would look like a crash of the kernels
                place = traceback.extract_tb(error.__traceback__)[-1]
                self.send(
                    "error",
                    PplregError(
                        f"pplreg's own code failed in the engine's process, at {Path(place.filename).name}:"
                        f"{place.lineno}: {error!r}. It says nothing about the kernels; please report it."
                    ),
                )


def exit_with_parent(lifeline: int) -> None:
    """The pipe closes however the parent dies, and this thread runs even while a kernel spins."""
    select.select([lifeline], [], [])
    os._exit(1)


if __name__ == "__main__":
    gc.freeze()  # the supervisor had it off during the imports, which it slows by an eighth
    gc.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold the whole model
    server = Server(Connection(int(sys.argv[1])))
    threading.Thread(target=exit_with_parent, args=(int(sys.argv[2]),), daemon=True).start()
    threading.Thread(target=server.report_progress, daemon=True).start()
    server.serve()
