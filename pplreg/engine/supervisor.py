"""Starts a child, calls it, and turns its death or silence into an exception with the evidence."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Literal

from pplreg.core.errors import PplregError, Unsupported
from pplreg.core.runs import RunFailure
from pplreg.core.trace import Trace
from pplreg.engine.protocol import Launch
from pplreg.store.files import refuse_full_disk

DEFAULT_TIMEOUT = 120.0
_START_TIMEOUT = 60.0  # a short --timeout is meant for kernels, not for loading a driver
_LOG_LINES = 12
# The child must import this very copy of pplreg, and nothing from the working folder. numpy's BLAS would
# start a thread for each core, and the pool has given those to others.
# The variable is put back for the engine's own BLAS.
_RUN_CHILD = """
import os, runpy, sys
home, kept = sys.argv.pop(), os.environ.copy()
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import numpy
os.environ.clear()
os.environ.update(kept)
sys.path[:0] = [] if home in sys.path else [home]
runpy.run_module("pplreg.engine.child", run_name="__main__")
"""


class EngineDied(PplregError):
    """The engine crashed or hung."""

    def __init__(self, how: Literal["crashed", "hung"], cause: str, log: list[str]) -> None:
        super().__init__(f"the engine {cause}")
        self.how, self.cause, self.log = how, cause, log
        self.chunks: range | None = None  # those being scored at the time


def failure_of(error: PplregError | OSError) -> RunFailure:
    if isinstance(error, EngineDied):
        return RunFailure(error.how, error.cause, tuple(error.log), error.chunks)
    if isinstance(error, OSError):
        return RunFailure("error", f"{error}. Check that path's permissions and free space.")
    return RunFailure("unsupported" if isinstance(error, Unsupported) else "error", str(error))


class Child:
    """One process with an engine loaded. `call` runs a method of `child.session.Session` in it."""

    def __init__(self, launch: Launch, env: Mapping[str, str], timeout: float) -> None:
        self.timeout = timeout
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed with the child)
        self._channel, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        descriptors = (theirs.fileno(), lifeline)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _RUN_CHILD, *map(str, descriptors), str(Path(__file__).parents[2])],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=descriptors,
            env={"GGML_NO_BACKTRACE": "1", **os.environ, **env},  # ggml would attach a debugger on abort
            process_group=0,  # Ctrl-C is the parent's to handle, and is no crash
        )
        theirs.close()
        os.close(lifeline)
        with suppress(OSError):  # a dead child is found out at the first call
            self._channel.send(("start", (launch,), {}))
        self._started = False

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return not self._channel.closed

    def call(
        self, method: str, *arguments: Any, on_batch: Callable[[Trace], None] | None = None, **options: Any
    ) -> Any:
        if not self._started:
            self._await_start()
        with suppress(OSError):  # a dead child is found out below
            self._channel.send((method, arguments, options))
        return self._receive(self.timeout, on_batch)

    def _await_start(self) -> None:
        try:
            self._receive(max(self.timeout, _START_TIMEOUT), None)
        except EngineDied as death:
            raise PplregError(
                f"the engine {death.cause} while it was being loaded: {' | '.join(death.log[-3:])}. "
                "Check that it was built for this machine, and that the headers are its own."
            ) from death
        except PplregError:
            self.close()
            raise
        self._started = True

    def _receive(self, timeout: float, on_batch: Callable[[Trace], None] | None) -> Any:
        while True:
            try:
                if not self._channel.poll(timeout):
                    raise self._died("hung", f"made no progress for {timeout:.3g} s")
                kind, value = self._channel.recv()
            except (EOFError, OSError):
                raise self._died("crashed", self._cause_of_death()) from None
            if kind == "result":
                return value
            if kind in ("error", "unsupported"):
                if "did not take effect" in value:  # it was read from a log that may have been cut short
                    refuse_full_disk(Path(tempfile.gettempdir()), "TMPDIR")
                raise (PplregError if kind == "error" else Unsupported)(value)
            if kind == "fault":
                raise self._died("crashed", f"gave up ({value})")
            if kind == "batch" and on_batch:
                on_batch(value)

    def _cause_of_death(self) -> str:
        try:
            code = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "closed its channel"
        if code >= 0:
            return f"exited with status {code}"
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        return f"died of {name}" + (" (perhaps for lack of memory)" if name == "SIGKILL" else "")

    def _died(self, how: Literal["crashed", "hung"], cause: str) -> EngineDied:
        tail = b""
        if not self._log.closed:
            size = os.fstat(self._log.fileno()).st_size
            tail = os.pread(self._log.fileno(), 4096, max(0, size - 4096))
        self.close()
        return EngineDied(how, cause, tail.decode(errors="replace").strip().splitlines()[-_LOG_LINES:])

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Afterwards it is suspended, so that its threads do not spin while another process is timed."""
        self._process.send_signal(signal.SIGCONT)
        yield
        self._process.send_signal(signal.SIGSTOP)

    def kill(self) -> None:
        """Safe from any thread: a call that is waiting for this child then ends."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        if self.alive:
            self.kill()
            self._channel.close()
            os.close(self._lifeline)
            self._log.close()
            with suppress(subprocess.TimeoutExpired):  # a process stuck in a driver cannot be reaped
                self._process.wait(5)
