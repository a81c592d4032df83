"""From a case's findings to its record: the decision, the words, and what to run next."""

from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.core.findings import Finding, Findings, Interrupted, Kind
from pplreg.core.result import FAIL, CaseResult, Command
from pplreg.engine.supervisor import failure_of
from pplreg.inputs.models import short_name
from pplreg.judge.decide import Decision, Policy, decide
from pplreg.report.case_record import case_record
from pplreg.runner.options import Options

_MENDED_BY_REFRESH = (Kind.NO_BASELINE, Kind.NO_BASELINE_HERE, Kind.ROUNDING_ACROSS_PLATFORMS)
_MAYBE_A_FAULT = (Kind.TOO_NOISY, Kind.LIMIT_TOO_WIDE, Kind.DOUBTED_OP)


def interrupted(error: PplregError | OSError) -> Finding:
    return Interrupted(failure_of(error))


def _defined(record: CaseResult, case: Case | None) -> CaseResult:
    record.definition = case.keys if case and (record.exit_code == FAIL or record.known) else None
    return record


def plain_record(name: str, *findings: Finding, case: Case | None = None) -> CaseResult:
    """For a case that no policy bears on."""
    found = {"scoring": findings}
    return _defined(case_record(name, found, decide(found, Policy()), Policy()), case)


def _next_command(options: Options, command: Command, case: Case, decision: Decision) -> str | None:
    if not decision.rules or decision.excused or command == "locate":
        return None
    rule = decision.rules[0]
    if rule.kind is Kind.HAZARD:
        return options.model_copy(update={"sanitize": True}).command("check", case.id)
    if (rule.verdict.exit_code == FAIL and rule.kind is not Kind.ABILITY_LOST) or rule.kind in _MAYBE_A_FAULT:
        return options.command("locate", case.id)
    refresh = rule.verdict.exit_code and rule.kind in _MENDED_BY_REFRESH and not options.against
    return options.command("refresh", case.id) if refresh else None


def reproducing(options: Options, name: str) -> str:
    """Once the op is named, what is left to do is to show it to others."""
    return f"{options.command('check', name)} --json failure.json; pplreg repro failure.json"


def judged(options: Options, command: Command, case: Case, findings: Findings) -> CaseResult:
    policy = Policy(options.strict, options.exact, command == "refresh", not options.against)
    decision = decide(findings, policy)
    record = case_record(
        case.id,
        findings,
        decision,
        policy,
        calibrated=command == "refresh" or options.calibrate,
        next_command=_next_command(options, command, case, decision),
        family=case.family or short_name(case.model.partition("?")[0]).lower(),
        random_weights=case.generated or None,
    )
    if command == "check" and record.exit_code == FAIL and record.culprits:
        record.next_command = reproducing(options, case.id)
    return _defined(record, case)
