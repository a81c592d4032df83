"""Looks inside one case for the op at fault, with each way to find one in turn."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

from pplreg.checks.auditing import audit
from pplreg.checks.trial import Trial
from pplreg.core import findings as f
from pplreg.core.audit import QUICK, THOROUGH, Audit, Sample
from pplreg.core.errors import PplregError
from pplreg.core.findings import Finding, Kind
from pplreg.core.nodes import Node
from pplreg.core.result import Culprit, OpError
from pplreg.core.runs import Role, RunFailed
from pplreg.engine.protocol import Watch
from pplreg.engine.supervisor import EngineDied, failure_of
from pplreg.judge import culprits, ops
from pplreg.judge.compare import OTHER_KERNELS, Limits, compare
from pplreg.search import races, switches
from pplreg.search.probe import Budget, Probe

_FAR_FURTHER = 3  # times the reference's error; another order of summing moves it far less
_IN_THE_LOGITS = (Kind.BEYOND_TOLERANCE, Kind.DISAGREEMENT)


@dataclass
class Located:
    findings: list[Finding] = field(default_factory=list)  # it can see what the checks let pass
    culprits: list[Culprit] = field(default_factory=list)
    op_errors: list[OpError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _worst_chunk(findings: Sequence[Finding]) -> int:
    for each in findings:
        match each:
            case f.Scored(trace) if place := trace.first_nonfinite():
                return place[0]
            case f.Reran(reruns) if reruns.first_chunk:
                return reruns.first_chunk - 1
            case f.Interrupted(failure) if failure.chunks and not each.twin:
                return failure.chunks.start
    compared = next((each.compared for each in findings if isinstance(each, f.BaselineCompared)), None)
    return int(compared.change.distance.mean(axis=1).argmax()) if compared else 0


class _Locator:
    def __init__(
        self, trial: Trial, findings: Sequence[Finding], budget: Budget, with_switches: bool, patient: bool
    ) -> None:
        prepared, chunk = trial.prepared, _worst_chunk(findings)
        self._trial, self._findings, self._budget = trial, findings, budget
        self._batch = next(batch for batch in prepared.batches if chunk in batch)
        self._kinds = {each.kind for each in findings}
        self._fails, self._small = any(each.signature for each in findings), prepared.model.facts.small
        self._erratic = bool(self._kinds & {Kind.VARIANCE, Kind.HANG, Kind.CRASH})
        dirty = any(each.signature and each.twin and each.twin.kind == "dirty" for each in findings)
        own = prepared.request()
        self._request = replace(own, job=replace(own.job, dirty=dirty), batches=(self._batch,), census=False)
        self.probe = Probe(
            trial.executor, replace(self._request, job=replace(prepared.job, dirty=dirty)), patient
        )
        self._hunt, self._switches_are_due = races.RaceHunt(self.probe), with_switches
        self.found = Located()

    def _try_switches(self, shows: switches.Shows | None) -> None:
        """As soon as the fault can be told from a sound pass, since the search may use up the budget."""
        if self._switches_are_due and shows:
            self._switches_are_due = False
            self.found.notes += switches.try_each(self.probe, shows, self._budget)

    def _as_variance(self) -> switches.Shows | None:
        patience = self._hunt.patience
        return (lambda probe: len(set(races.digests(probe, patience + 1))) > 1) if patience else None

    def _in_the_logits(self) -> switches.Shows | None:
        """None where the fault is too slight to show in one batch."""
        baseline = self._trial.lookup.baseline
        match next((each for each in self._findings if each.kind in _IN_THE_LOGITS), None):
            case f.TwinCompared(sound, compared) if compared:
                limits = Limits(slack=OTHER_KERNELS)
            case f.BaselineCompared(compared) if compared and baseline:
                sound, limits = baseline.trace, Limits()
            case _:
                return None

        def differs(probe: Probe) -> bool:
            return compare(sound.select(self._batch), probe.score().trace, compared.floor, limits).failed

        return differs if self._switches_are_due and differs(self.probe) else None

    def _nonfinite(self) -> bool:
        if not (seen := self.probe.watch(Watch(find_nonfinite=True)).nonfinite):
            return False
        swallowed = "" if Kind.NONFINITE in self._kinds else "; a later op swallows it"
        finding = f"it is the first node with a NaN or an infinity{swallowed}"
        self.found.culprits = [culprits.culprit(seen[0], finding, seen[1])]
        self.found.findings.append(f.Nonfinite("node"))
        if self._small:  # a large model's audit is of a shorter run, whose nodes have other positions
            with suppress(PplregError):  # the node stands without it
                self.found.culprits[:0] = self._wrong_before(seen[0])
        return True

    def _wrong_before(self, node: Node) -> list[Culprit]:
        """A NaN can come of another op's finite error, such as a wrong index. Later ops only pass it on."""
        earlier = [
            replace(each, readings=[r for r in each.readings if r.nodes[-1].position < node.position])
            for each in self._audit(self.probe, THOROUGH)
            if isinstance(each, f.WrongOp)
        ]
        return [each for each in culprits.of_findings(earlier) if each.op != node.op]

    def _audit(self, probe: Probe, sample: Sample) -> list[Finding]:
        probe.close()
        found = audit(
            self._trial, replace(self._request, job=replace(self._request.job, env=probe.job.env)), sample
        )
        if isinstance(found[0], f.Interrupted):
            raise RunFailed(found[0].failure)
        return found

    def _wrong_ops(self) -> f.Audited | None:
        def of_suspects(named: Sequence[Culprit]) -> Sample:
            """Over all ops, a large model's audit takes half a minute."""
            quick = suspects and not self._trial.prepared.model.generated
            return replace(QUICK if quick else THOROUGH, ops=tuple(sorted({each.op for each in named})))

        suspects = culprits.of_findings(self._findings)
        audited, *wrong = self._audit(
            self.probe, of_suspects(suspects) if suspects and not self._small else THOROUGH
        )
        if not isinstance(audited, f.Audited):
            return None
        self.found.findings += wrong
        self.found.culprits = named = culprits.of_findings(wrong)
        self.found.op_errors = culprits.by_layer(audited.audit.readings)
        self.found.notes.append(f"compared {audited.audit.nodes} sampled nodes with exact arithmetic")
        if named:
            self._try_switches(lambda probe: len(self._audit(probe, of_suspects(named))) > 1)
        return audited

    def _errs_more(self, own: Audit, role: Role, name: str) -> list[Culprit]:
        """An op's limit allows the coarsest sound rounding, so a fault in a precise kernel can hide in it."""
        theirs = audit(self._trial, replace(self._request, role=role), THOROUGH)[0]
        grown = ops.more_exact(theirs.audit, own) if isinstance(theirs, f.Audited) else {}
        found = []
        for group, (now, then) in sorted(grown.items(), key=lambda item: -item[1][0]):
            worst = max((r for r in own.readings if r.group == group), key=lambda r: r.deviation.error)
            finding = f"its relative error against float64 is {now:.1g}, and {then:.1g} on {name}"
            found += [culprits.culprit(node, finding) for node in worst.nodes if now > _FAR_FURTHER * then]
        return found

    def _unlike_the_reference(self, nodes: Sequence[Node], audited: f.Audited | None) -> list[Culprit]:
        """An op that is given other parameters, errs far more, or differs and has no exact reference."""
        trial, job = self._trial, self.probe.job
        role = Role.AGAINST if trial.against else Role.BUNDLED
        other = trial.executor.engines(role)
        if not audited or other.backend != job.backend or other.info.ggml != self.probe.engine.info.ggml:
            return []
        self.probe.close()
        with closing(Probe(trial.executor, replace(self.probe.request, role=role))) as reference:
            theirs = reference.watch(Watch(list_nodes=True, expected={}))
        layouts = {node.key: node.layout for node in theirs.nodes}
        if moved := [node for node in nodes if layouts.get(node.key, node.layout) != node.layout]:
            finding = f"it is given other parameters than on {other.build.name}"
            return culprits.merged([culprits.culprit(node, finding) for node in moved])
        if found := self._errs_more(audited.audit, role, other.build.name):
            return found
        node = self.probe.watch(Watch(expected=theirs.digests)).varied
        finding = f"it has no exact reference, and is the first to differ from {other.build.name}"
        return [culprits.culprit(node, finding)] if node and node.op in audited.unjudged else []

    def _varies(self, nodes: list[Node], audited: f.Audited | None) -> None:
        # A fault in every process's first pass looks steady to `check`, so a steady one gets one round too.
        steady = self._fails and not self._erratic
        race = self._hunt.search(
            nodes, Budget(0) if steady else self._budget, lambda: self._try_switches(self._as_variance())
        )
        self.found.culprits = race.culprits
        if race.varies or not steady:
            self.found.notes += filter(None, [race.note])
            self.found.findings += [f.PassesVaried()] * race.varies
            return
        with suppress(PplregError):  # the other engine may be unable to run the case
            self.found.culprits = self._unlike_the_reference(nodes, audited)
        if not self.found.culprits:
            unjudged = audited.unjudged if audited else ()
            where = f"{', '.join(unjudged)}, with no exact reference, and at " if unjudged else ""
            hint = "; name the last good build with --against" * (not self._trial.against)
            advice = f"look at {where}how the graph is built{hint}"
            self.found.notes.append(f"reruns agree, and no op stands out from rounding, so {advice}")

    def steps(self) -> None:
        if Kind.VARIANCE in self._kinds and self._switches_are_due:
            self._hunt.show_unwatched(Budget(self._budget.left / 3))
            self._try_switches(self._as_variance())
        # Reading every node of a large model takes a minute, so that waits for a reason.
        if (self._small or self._erratic or Kind.NONFINITE in self._kinds) and self._nonfinite():
            return
        audited = None if self._erratic else self._wrong_ops()
        if self.found.culprits or (audited and not (audited.unjudged or self._small or self._fails)):
            return
        self._try_switches(self._in_the_logits())
        self._varies(self.probe.nodes(), audited)

    def last_started(self) -> None:
        """A death in a pass that was not watched names no node, so watch until it happens again."""
        while not self.probe.died_watched and not self._budget.spent:
            with suppress(EngineDied):
                self.probe.watch(Watch())
        if node := self.probe.died_in:
            self.found.culprits = [
                culprits.culprit(node, "it was the last node started when the engine died or hung")
            ]


def locate(
    trial: Trial,
    findings: Sequence[Finding],
    budget: Budget,
    with_switches: bool = False,
    patient: bool = False,
) -> Located:
    """`findings` are what the checks found. They tell which batch to look at, and what to look for."""
    locator = _Locator(trial, findings, budget, with_switches, patient)
    with closing(locator.probe):
        try:
            locator.steps()
        except PplregError as error:
            locator.found.findings.append(f.Interrupted(failure := failure_of(error)))
            if failure.is_death and (failure.chunks or locator.probe.died_watched):
                locator.last_started()
    return locator.found
