"""JUnit XML within Jenkins' schema: a wrong engine is a failure, and what was not measured is an error."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from pplreg.core.result import CaseResult, Result, Verdict, exit_code
from pplreg.report import figures, outline, speeds

_CASE_PROPERTIES = ("verdict", "update", "ppl", "baseline_ppl")


def _add(parent: Element, tag: str, lines: list[str] | None = None, **attributes: str) -> Element:
    """ElementTree escapes markup, but writes the characters that XML forbids as they are."""
    element = SubElement(parent, tag, {name: figures.printable(value) for name, value in attributes.items()})
    element.text = "\n".join(outline.lines(lines)) if lines else None
    return element


def _properties(parent: Element, result: Result) -> None:
    """Only a suite may have any, so those of a case carry its id."""
    values = {name: getattr(result, name) for name in ("platform", "engine", "against")}
    for case in result.cases:
        values |= {f"{case.id}.{name}": getattr(case, name) for name in _CASE_PROPERTIES}
    if given := {name: value for name, value in values.items() if value is not None}:
        properties = _add(parent, "properties")
        for name, value in given.items():
            _add(properties, "property", name=name, value=str(value))


def _case(suite: Element, case: CaseResult) -> None:
    element = _add(suite, "testcase", name=case.id, classname=suite.attrib["name"])
    story, status = outline.story(case), figures.status(case)
    message = ": ".join([status, *story[:1]])
    if case.exit_code:
        _add(element, "failure" if case.exit_code == 1 else "error", story, type=status, message=message)
    elif case.verdict is Verdict.SKIPPED or figures.fails_as_known(case):
        _add(element, "skipped", story, message=message)
    elif story:
        _add(element, "system-out", story)
    if case.log:
        _add(element, "system-err", case.log)


def render(result: Result) -> str:
    root = Element("testsuites", name="pplreg")
    name = f"pplreg.{result.command}.{result.suite}"
    suite = _add(root, "testsuite", name=name, timestamp=result.created[:19])  # the schema has no time zone
    _properties(suite, result)
    for case in result.cases:
        _case(suite, case)
    for speed in result.speeds or ():
        test = _add(suite, "testcase", name=f"speed: {speed.workload}, {speed.regime}", classname=name)
        told = [speeds.line(speed)]
        if exit_code(speed) == 1:
            _add(test, "failure", told, type="slower", message=told[0])
        else:
            _add(test, "system-out", told)
    if reason := outline.nothing_measured(result):  # readers of JUnit would take the cases alone for a pass
        test = _add(
            suite,
            "testcase",
            name="some case ran" if result.nothing_ran or result.idle_gpus else "it was measured",
            classname=name,
        )
        _add(test, "error", [reason], type="error", message=f"error: {reason}")
    if told := [
        *outline.answer(result),
        *outline.culprit_lines(result),
        *outline.rung_lines(result),
        *outline.notes(result),
    ]:
        _add(suite, "system-out", told)
    counted = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {key: str(len(suite.findall(path))) for key, path in counted.items()}
    root.attrib |= {key: suite.attrib[key] for key in ("tests", "failures", "errors")}
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'
