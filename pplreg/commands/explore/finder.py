"""Turns failing draws into findings: confirmed, shrunk, saved, and one for each cause."""

import shlex
import threading
from dataclasses import dataclass
from pathlib import Path

from pplreg.commands.explore import saving, shrinking
from pplreg.commands.explore.bench import Bench
from pplreg.commands.explore.draws import case_of
from pplreg.commands.explore.retrial import Retrial
from pplreg.commands.explore.symptom import Symptom
from pplreg.commands.verdicts import judged
from pplreg.commands.workspace import Workspace
from pplreg.core.exploration import Discovery
from pplreg.core.findings import Findings, Kind
from pplreg.core.result import Result
from pplreg.inputs.known_faults import KnownFault
from pplreg.inputs.zoo.space import Choice
from pplreg.report import issue
from pplreg.store.files import write_together

_MOST_MODELS_KEPT = 20


@dataclass
class _Cause:
    symptom: Symptom
    trigger: Choice
    known: KnownFault | None
    discovery: Discovery


class Finder:
    def __init__(self, workspace: Workspace, bench: Bench, result: Result, folder: Path) -> None:
        self._workspace, self._bench, self._result, self._folder = workspace, bench, result, folder
        self._causes: list[_Cause] = []
        self._lock = threading.RLock()

    @property
    def discoveries(self) -> list[Discovery]:
        """In the order of the result's cases."""
        return [cause.discovery for cause in self._causes]

    @property
    def has_news(self) -> bool:
        return any(not cause.known for cause in self._causes)

    def _earlier(self, choice: Choice, retrial: Retrial, shrunk: bool) -> _Cause | None:
        """An op or an abort names its cause. A failure of the logits alone is told by its trigger."""
        symptom, known = retrial.symptom, retrial.looks_known(choice)
        for cause in self._causes:
            if cause.known:
                if cause.known is known:
                    return cause
                continue
            same_symptom = str(cause.symptom) == str(symptom)
            if (
                same_symptom
                and symptom.detail
                and (symptom.kind is Kind.CRASH or not symptom.detail.startswith("MUL_MAT"))
            ):
                return cause
            needed = {
                axis: value for axis, value in cause.trigger.items() if (axis, value) != ("model", "llama")
            }
            if needed.items() <= choice.items() and (same_symptom or needed):
                return cause
            if same_symptom and shrunk and cause.trigger.keys() == choice.keys():
                return cause
        return None

    def _replay(self, path: Path, name: str) -> list[str]:
        options = self._workspace.options.model_copy(update={"suite_arguments": ("--suite", str(path))})
        return [options.command(command, name) for command in ("check", "locate")]

    def _save(
        self,
        choice: Choice,
        stepless: Choice,
        trigger: Choice,
        symptom: Symptom,
        findings: Findings,
        known: KnownFault | None,
    ) -> Discovery:
        name = saving.name_of(choice, str(symptom))
        case, for_peer, path = case_of(choice, name), case_of(stepless, name), self._folder / f"{name}.toml"
        assert case is not None and for_peer is not None
        record = judged(
            self._workspace, "explore", case.model_copy(update={"known": known and known.reason}), findings
        )
        replay = self._replay(path, name)
        record.next_command = None if known else replay[1]
        told = shlex.join(f"{axis}={str(value).lower()}" for axis, value in trigger.items())
        found = Discovery(
            case=name, cause=str(symptom), trigger=told, suite=str(path), report=str(path.with_suffix(".md"))
        )
        saving.write_suite(path, choice, found.cause)
        if len(self._causes) < _MOST_MODELS_KEPT:
            saving.write_model(path.with_suffix(".gguf"), case, self._bench)
        commands = issue.with_llama_cpp(for_peer, record, saving.TEXT, symptom.twin)
        report = issue.render(self._result, found, case, record, commands, replay)
        write_together({Path(found.report): report.encode()})
        self._result.cases.append(record)
        self._workspace.progress.note(
            f"{'known fault' if known else 'found'}: {symptom}, with {told}; see {found.report}"
        )
        return found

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
        draft = self._folder / f"{saving.name_of(choice, str(retrial.symptom))}.toml"
        saving.write_suite(draft, choice, str(retrial.symptom))  # in case of Ctrl-C while it shrinks
        fails = retrial.while_shrinking(choice)
        stepless = trigger = shrinking.plainest(choice, fails)
        if not self._earlier(trigger, retrial, shrunk=True):
            smallest = shrinking.smallest(trigger, fails)
            if again := retrial.confirmed(smallest):
                choice, seen = smallest, again
            elif not retrial.confirmed(trigger):  # shrinking was misled
                trigger = choice
            stepless = retrial.without_steps(choice)
        with self._lock:  # another job may have come to the same cause
            if not self._counted(trigger, retrial, shrunk=True):
                known = retrial.looks_known(trigger)
                discovery = self._save(choice, stepless, trigger, *seen, known)
                discovery.seconds = seconds
                self._causes.append(_Cause(retrial.symptom, trigger, known, discovery))
            if not any(Path(each.suite) == draft for each in self.discoveries):
                draft.unlink()
        return True
