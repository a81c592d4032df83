"""From a case's findings to its record: the policy that holds for it, the decision, and the words."""

from typing import Literal

from pplreg.commands.workspace import Workspace
from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.core.findings import Finding, Findings, Interrupted, Kind
from pplreg.core.result import CaseResult, Command
from pplreg.engine.supervisor import failure_of
from pplreg.inputs.models import GENERATED, short_name
from pplreg.judge.decide import Decision, Policy, decide
from pplreg.report.case_record import case_record

_MENDED_BY_REFRESH = (Kind.NO_BASELINE, Kind.NO_BASELINE_HERE, Kind.ROUNDING_ACROSS_PLATFORMS)
_MAYBE_A_FAULT = (Kind.TOO_NOISY, Kind.LIMIT_TOO_WIDE)


def interrupted(error: PplregError | OSError) -> Finding:
    return Interrupted(failure_of(error))


def plain_record(name: str, *findings: Finding) -> CaseResult:
    """For a case that no policy bears on."""
    found = {"scoring": findings}
    return case_record(name, found, decide(found, Policy()), Policy())


def known_scope(workspace: Workspace, case: Case) -> Literal["case", "cpu-twin"] | None:
    """What the case's declared failure covers here."""
    engine = workspace.engines.tested
    own, on_cpu = (case.is_known_to_fail(engine.platform_of(b), engine.info) for b in (engine.backend, "cpu"))
    return "case" if own else "cpu-twin" if on_cpu else None


def _policy(workspace: Workspace, command: Command, case: Case) -> Policy:
    options, known = workspace.options, known_scope(workspace, case)
    return Policy(options.strict, options.exact, command == "refresh", known, not options.against)


def _next_command(workspace: Workspace, command: Command, case: Case, decision: Decision) -> str | None:
    if not decision.rules or decision.excused or command == "locate":
        return None
    rule, options = decision.rules[0], workspace.options
    if rule.verdict.exit_code == 1 or rule.kind in _MAYBE_A_FAULT:
        return options.command("locate", case.id)
    refresh = rule.verdict.exit_code and rule.kind in _MENDED_BY_REFRESH and not options.against
    return options.command("refresh", case.id) if refresh else None


def judged(workspace: Workspace, command: Command, case: Case, findings: Findings) -> CaseResult:
    policy = _policy(workspace, command, case)
    decision = decide(findings, policy)
    return case_record(
        case.id,
        findings,
        decision,
        policy,
        case.known,
        next_command=_next_command(workspace, command, case, decision),
        family=case.family or short_name(case.model.partition("?")[0]).lower(),
        random_weights=case.model.startswith(GENERATED) or None,
        acceptable=decision.acceptable if "calibration" in findings else None,
    )
