"""Turns failing draws into findings: confirmed, shrunk, saved, and one for each cause."""

import re
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pplreg.commands.explore.bench import Bench
from pplreg.commands.explore.failures import origin
from pplreg.commands.explore.retrial import Retrial
from pplreg.core.errors import PplregError
from pplreg.core.exploration import Discovery
from pplreg.core.outcomes import Outcome
from pplreg.core.result import Result
from pplreg.inputs.known_faults import KnownFault
from pplreg.inputs.suite import as_suite_file
from pplreg.inputs.zoo.space import Choice
from pplreg.report import issue
from pplreg.reproducer import folder as folders
from pplreg.reproducer.folder import Failing
from pplreg.runner.runner import Runner
from pplreg.search import shrinking
from pplreg.store.files import key_of, write_together


def _name_of(choice: Choice, cause: str) -> str:
    """The same for the same finding, so that a second search replaces its files."""
    words = re.sub(r"[^a-z0-9]+", "-", f"{choice['model']} {choice.get('quantize', '')}".lower()).strip("-")
    return f"{words}-{key_of(dict(choice), cause)[:6]}"


@dataclass
class _Cause:
    failure: Outcome
    trigger: Choice
    known: KnownFault | None
    discovery: Discovery


class Finder:
    def __init__(self, runner: Runner, bench: Bench, result: Result, folder: Path) -> None:
        self._runner, self._bench, self._result, self._folder = runner, bench, result, folder
        self._causes: list[_Cause] = []
        self._lock = threading.RLock()

    @property
    def discoveries(self) -> list[Discovery]:
        """In the order of the result's cases."""
        return [cause.discovery for cause in self._causes]

    @property
    def has_news(self) -> bool:
        return any(not case.known for case in self._result.cases)

    def _earlier(self, choice: Choice, retrial: Retrial, shrunk: bool) -> _Cause | None:
        """An op or an abort names its cause. A failure of the logits alone is told by its trigger."""
        signature, known = retrial.failure.signature, retrial.looks_known(choice)
        # Too many kernels lie behind a matmul for it to name one.
        named = signature and (signature.kind == "crash" or (signature.op and "MUL_MAT" not in signature.op))
        for cause in self._causes:
            if cause.known:
                if cause.known is known:
                    return cause
                continue
            same = origin(cause.failure) == origin(retrial.failure)
            if same and named:
                return cause
            needed = {
                axis: value for axis, value in cause.trigger.items() if (axis, value) != ("model", "llama")
            }
            if needed.items() <= choice.items() and (same or needed):
                return cause
            if same and shrunk and cause.trigger.keys() == choice.keys():
                return cause
        return None

    def _save(
        self, choice: Choice, trigger: Choice, seen: Failing, larger: Failing
    ) -> tuple[Discovery, bool]:
        """With whether all its failures are known. If it cannot be written, the result still has it."""
        cause = issue.cause_of(seen.failure)
        name = _name_of(choice, cause)
        case, record = seen.case.model_copy(update={"id": name}), seen.record.model_copy(update={"id": name})
        path, folder = self._folder / f"{name}.toml", self._folder / name
        options = self._runner.options.model_copy(update={"suite_arguments": ("--suite", str(path))})
        record.next_command = None if record.known else options.command("locate", name)
        record.definition = case.keys
        told = shlex.join(f"{axis}={str(value).lower()}" for axis, value in trigger.items())
        found = Discovery(
            case=name, cause=cause, trigger=told, suite=str(path), report=str(folder / folders.PAGE)
        )
        self._result.cases.append(record)
        with self._writing(name):
            write_together({path: as_suite_file(case).encode()})
            folders.write(folder, self._result, [seen, *[larger] * (larger is not seen)], self._bench.opened)
        self._runner.progress.note(
            f"{'known fault' if record.known else 'found'}: {cause}, with {told}; see {found.report}"
        )
        return found, bool(record.known)

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (PplregError, OSError) as error:
            self._result.errors.append(f"the files of {name} were not all written: {error}")

    def _counted(self, choice: Choice, retrial: Retrial, shrunk: bool) -> bool:
        """Whether it has an earlier finding's cause, to whose failures it is then added."""
        with self._lock:
            if cause := self._earlier(choice, retrial, shrunk):
                cause.discovery.failures += 1
            return cause is not None

    def follow_up(self, choice: Choice, retrial: Retrial, seconds: float) -> bool:
        """Whether the failure was real. It was met so many `seconds` into the search."""
        if self._counted(choice, retrial, shrunk=False):
            return True
        if not (seen := retrial.confirmed(choice)):
            return False
        name, larger = _name_of(choice, issue.cause_of(retrial.failure)), seen
        draft = self._folder / f"{name}.draft.toml"
        with suppress(PplregError):  # it is there in case of Ctrl-C; the finding's own files report the error
            write_together({draft: as_suite_file(seen.case.model_copy(update={"id": name})).encode()})
        fails = retrial.while_shrinking(choice)
        trigger = shrinking.plainest(choice, fails)
        if not self._earlier(trigger, retrial, shrunk=True):
            smallest = shrinking.smallest(trigger, fails)
            if again := retrial.confirmed(smallest):
                choice, seen = smallest, again
            elif not retrial.confirmed(trigger):  # shrinking was misled
                trigger = choice
        with self._lock:  # another job may have come to the same cause
            if not self._counted(trigger, retrial, shrunk=True):
                discovery, is_known = self._save(choice, trigger, seen, larger)
                discovery.seconds, known = seconds, retrial.looks_known(trigger) if is_known else None
                self._causes.append(_Cause(retrial.failure, trigger, known, discovery))
            with suppress(OSError):
                draft.unlink()
        return True
