"""The gate: score each case, rerun it, and judge it against its baseline and its twins."""

from pplreg.commands.each_case import each_case
from pplreg.commands.gate import Gate
from pplreg.commands.workspace import Workspace
from pplreg.core.result import Result
from pplreg.inputs.suite import Suite
from pplreg.report.shared_paths import what_failures_share
from pplreg.store import failures


def check(workspace: Workspace, suite: Suite) -> Result:
    result = each_case(workspace, "check", suite, Gate(workspace, suite))
    if failed := [case.id for case in result.cases if case.exit_code == 1]:
        failures.remember(suite.name, workspace.engines.tested_name, failed)
    shared = what_failures_share(result.cases)
    return result.model_copy(update={"notes": [*result.notes, shared]}) if shared else result
