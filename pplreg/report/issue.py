"""A failure as Markdown, to paste into an issue of llama.cpp."""

from collections.abc import Sequence

from pplreg.core.case import Case
from pplreg.core.exhibit import Exhibit
from pplreg.core.outcomes import Outcome
from pplreg.core.result import CaseResult, Result
from pplreg.report import outline
from pplreg.report.markdown import block, code, table

_CAUSES = {
    "hang": "the engine hangs",
    "nonfinite": "the logits hold a NaN or an infinity",
    "hazard": "a sanitizer reports a kernel",
    "variance": "a rerun gives other bits",
}
_GLOSSES = {  # of what may stand in a command
    "$SRC": "`SRC` is the checkout of llama.cpp.",
    "$LIB": "`LIB` is the folder of its libraries.",
    "scratch_guard.c": "`scratch_guard.c` gives each op only the scratch space that `ggml_graph_plan` asks "
    "for it, and aborts on a write past that.",
}


def cause_of(failure: Outcome) -> str:
    if not (signature := failure.signature):
        return "the engine refuses what the other build runs"
    if signature.kind == "crash":
        return f"the engine aborts: {signature.assertion or signature.signal or 'it gives up'}"
    if signature.kind == "disagreement":
        return f"it disagrees with its {failure.twin} twin"
    if signature.op:
        return f"{signature.op} is wrong"
    return _CAUSES.get(signature.kind, "the logits differ from the other build's")


def _exhibit(shown: Exhibit) -> list[str]:
    rows = [[what, code(gave)] for what, gave in shown.rows]
    return [f"### {shown.title}", block(shown.commands, "sh"), table(["run", "gives"], rows), shown.remark]


def render(run: Result, case: Case, failure: Outcome, record: CaseResult, exhibits: Sequence[Exhibit]) -> str:
    culprits = Result(command="check", suite=case.id, culprits=record.culprits or [])
    facts = {"faulty build": run.engine, "sound build": run.against, "platform": run.platform}
    facts["model" + ", with random weights" * case.generated] = outline.case_line(case.keys)
    seen = [*outline.culprit_lines(culprits), *([] if record.culprits else record.evidence[:4])]
    named = [each.op for each in record.culprits or () if each.times_rounding]
    commands = " ".join(command for each in exhibits for command in each.commands)
    parts = [
        f"## {code(f'{named[0]} is wrong' if named else cause_of(failure))}",
        table(["what", "is"], [[name, code(str(value))] for name, value in facts.items() if value]),
        block([*seen, *record.log[-4:]]),
        *(part for each in exhibits for part in _exhibit(each)),
        " ".join(gloss for word, gloss in _GLOSSES.items() if word in commands),
        "None of llama.cpp's own tools was seen to show it." * (not exhibits),
        "### With pplreg",
        block(
            [f"pplreg check --suite case.toml --engine FAULTY{' --against SOUND' * bool(run.against)}"], "sh"
        ),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
