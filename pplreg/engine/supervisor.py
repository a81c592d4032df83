"""Starts a child, calls it, and turns its death or silence into an exception with the evidence."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Literal

from pplreg.core.errors import OutOfMemory, PplregError, Unsupported
from pplreg.core.runs import Assertion, RunFailed, RunFailure
from pplreg.core.trace import Trace
from pplreg.engine.protocol import SHORT_OF_MEMORY, Launch
from pplreg.store.files import refuse_full_disk

DEFAULT_TIMEOUT = 120.0
_START_TIMEOUT = 60.0  # a short --timeout is meant for kernels, not for loading a driver
_LOG_LINES = 12
_ASSERTION = re.compile(r"(\S*?([\w.-]+\.(?:c|cpp|cu|cuh|h|hpp|m))):\d+: (.*)")
# The child must import this very copy of pplreg, and nothing from the working folder. numpy's BLAS would
# start a thread for each core, and the pool has given those to others.
# The variable is put back for the engine's own BLAS.
_RUN_CHILD = """
import gc, os, runpy, sys
gc.disable()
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

    def __init__(
        self, how: Literal["crashed", "hung"], cause: str, log: list[str], signal: str | None
    ) -> None:
        super().__init__(f"the engine {cause}")
        self.how, self.cause, self.log, self.signal = how, cause, log, signal
        self.chunks: range | None = None  # those being scored at the time


def short_of_memory(error: PplregError) -> bool:
    if isinstance(error, EngineDied):
        return error.signal == "SIGKILL" or any(map(SHORT_OF_MEMORY.search, error.log))
    return isinstance(error, OutOfMemory)


def _assertion(log: list[str]) -> Assertion | None:
    """The last one that ggml printed. Sizes are taken out of a message, but not out of a condition."""
    found = next(filter(None, map(_ASSERTION.search, reversed(log))), None)
    if not found:
        return None
    condition = found[3].startswith("GGML_ASSERT")
    text = found[3] if condition else re.sub(r"\(.*?-\d+.*?\)|\b(0x[\da-f]+|\d+)\b", "N", found[3])
    return Assertion(f"{found[2]}: {text}", condition and "ggml/src/ggml-" not in found[1])


def failure_of(error: PplregError | OSError) -> RunFailure:
    if isinstance(error, EngineDied):
        log = tuple(error.log)
        return RunFailure(error.how, error.cause, log, error.chunks, error.signal, _assertion(error.log))
    if isinstance(error, RunFailed):
        return error.failure
    if isinstance(error, Unsupported):
        return RunFailure("unsupported", error.reason, lack=error.lack, advice=error.advice)
    if isinstance(error, OSError):
        return RunFailure("error", f"{error}. Check that path's permissions and free space.")
    return RunFailure("error", str(error))


class Child:
    """One process with an engine loaded. `call` runs a method of `child.session.Session` in it."""

    def __init__(self, launch: Launch, env: Mapping[str, str], timeout: float) -> None:
        self.timeout = timeout
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed with the child)
        self._channel, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        descriptors, python = (theirs.fileno(), lifeline), (sys.executable, "-P", "-c", _RUN_CHILD)
        self._process = subprocess.Popen(
            [*launch.wrapper, *python, *map(str, descriptors), str(Path(__file__).parents[2])],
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
        self.opening = False  # it has been asked for a run, and has not yet opened the context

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
                raise self._died("crashed", *self._cause_of_death()) from None
            if kind == "result":
                return value
            if kind == "error":
                refuse_full_disk(Path(tempfile.gettempdir()), "TMPDIR")  # its log may have been cut short
                raise value
            if kind == "fault":
                raise self._died("crashed", f"gave up ({value})")
            if kind == "opened":
                self.opening = False
            if kind == "batch" and on_batch:
                on_batch(value)

    def _cause_of_death(self) -> tuple[str, str | None]:
        """In words, and the signal if there was one."""
        try:
            code = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "closed its channel", None
        if code >= 0:
            return f"exited with status {code}", None
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        return f"died of {name}" + (" (perhaps for lack of memory)" if name == "SIGKILL" else ""), name

    def _died(self, how: Literal["crashed", "hung"], cause: str, signal: str | None = None) -> EngineDied:
        tail = b""
        if not self._log.closed:
            size = os.fstat(self._log.fileno()).st_size
            tail = os.pread(self._log.fileno(), 4096, max(0, size - 4096))
        self.close()
        return EngineDied(
            how, cause, tail.decode(errors="replace").strip().splitlines()[-_LOG_LINES:], signal
        )

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Afterwards it is suspended, so that its threads do not spin while another process is timed."""
        self._process.send_signal(signal.SIGCONT)
        yield
        self._process.send_signal(signal.SIGSTOP)

    def finish(self) -> None:
        """Let it exit by itself, so that its wrapper has the last word."""
        with suppress(OSError, subprocess.TimeoutExpired):
            self._channel.send(("exit", (), {}))
            self._process.wait(_START_TIMEOUT)
        self.close()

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
