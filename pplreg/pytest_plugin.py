"""Collects a suite's cases as tests. Every pytest run loads this, so it imports the rest only when needed."""

import glob
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import pplreg

if TYPE_CHECKING:
    from pplreg.core.result import Result

_VALUES = ("engine", "headers", "against", "baselines", "backend", "device", "jobs")
_SWITCHES = ("build", "strict", "exact", "allow-untested", "require-coverage", "no-merge-base")
_NOTE = "pplreg note"
_COLLECTED = pytest.StashKey[list[Path]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("pplreg_suites", "patterns of suite files whose cases are collected as tests", type="args")
    group = parser.getgroup("pplreg")
    for name in (*_VALUES, *_SWITCHES):
        action = "store_true" if name in _SWITCHES else "store"
        group.addoption(f"--pplreg-{name}", action=action, help=f"as `pplreg check --{name}`")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if any(map(file_path.match, parent.config.getini("pplreg_suites"))):
        return SuiteFile.from_parent(parent, path=file_path)
    return None


def _uncollected(config: pytest.Config) -> Iterator[str]:
    """Why suites that this run was meant to check are not in it."""
    root, patterns = config.rootpath, config.getini("pplreg_suites")
    starts = [(config.invocation_params.dir / name).resolve() for name in config.args]
    is_whole = config.args_source is config.ArgsSource.TESTPATHS or root.resolve() in starts
    if config.getoption("lf", False) or not (is_whole or any(path.is_dir() for path in starts)):
        return  # the user picked single files or tests
    collected = config.stash.get(_COLLECTED, [])
    cure = "Check `testpaths` and what pytest ignores, or name it on the command line"
    for pattern in patterns:
        found = [root / name for name in glob.glob(pattern, root_dir=root)]  # noqa: PTH207 (it may be absolute)
        if not found and not any(path.match(pattern) for path in collected):
            deeper = glob.iglob(f"**/{pattern}", root_dir=root, recursive=True)  # noqa: PTH207
            if not (found := [root / name for name in deeper]):
                yield f"pplreg_suites names {pattern}, but no file under {root} matches. Check its spelling."
        if is_whole:
            yield from (
                f"the suite {path} was not collected. {cure}." for path in found if path not in collected
            )
    if not collected and any(str(word).startswith("--pplreg-") for word in config.invocation_params.args):
        yield f"a --pplreg option is given, but no suite was collected. List one in pplreg_suites. {cure}."


def pytest_collection_modifyitems(config: pytest.Config) -> None:
    if problem := next(_uncollected(config), None):  # as a report, since that reaches past pytest-xdist
        report = pytest.CollectReport("pplreg_suites", "failed", f"pplreg: error: {problem}", [])
        config.hook.pytest_collectreport(report=report)


class SuiteFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        self.config.stash.setdefault(_COLLECTED, []).append(self.path)
        try:
            cases = pplreg.cases(self.path)
        except pplreg.PplregError as error:
            raise self.CollectError(str(error)) from error
        return (CaseTest.from_parent(self, name=case.id) for case in cases)

    def _check(self) -> "Result":
        names = (name.replace("-", "_") for name in (*_VALUES, *_SWITCHES))
        options = {name: self.config.getoption(f"pplreg_{name}") for name in names}
        options["merge_base"] = not options.pop("no_merge_base")
        if options["baselines"] is None:
            options["baselines"] = self.config.rootpath / "baselines"
        chosen = [item.name for item in self.session.items if item.path == self.path]
        return pplreg.check(self.path, select=chosen, **options)

    @cached_property
    def result(self) -> "Result":
        """All the chosen cases run at once, on one pool of engines, when the first is asked for."""
        if not hasattr(self.config, "workerinput"):
            return self._check()
        from pplreg.store.files import key_of, made_once

        # Of pytest-xdist's workers, one runs them and the others wait.
        shared = Path(self.config.option.basetemp).parent / f"pplreg-{key_of(self.path)}.json"
        return pplreg.load(made_once(shared, lambda path: path.write_text(self._check().to_json(), "utf-8")))


class CaseTest(pytest.Item):
    def runtest(self) -> None:
        from pplreg.report import figures, outline

        assert isinstance(self.parent, SuiteFile)
        result = self.parent.result
        case = next(case for case in result.cases if case.id == self.name)
        self.user_properties += [(_NOTE, text) for text in (*outline.answer(result), *result.notes)]
        self.user_properties += [(_NOTE, f"{case.id}: {text}") for text in case.warnings]
        story = "\n".join(
            [f"{case.id}: {figures.status(case)}", *outline.story(case), *outline.lines(case.log)]
        )
        if reason := story if case.exit_code else outline.nothing_measured(result):
            pytest.fail(reason, pytrace=False)
        if figures.fails_as_known(case):
            pytest.xfail(str(case.known))
        if case.verdict is pplreg.Verdict.SKIPPED:
            pytest.skip(" ".join(case.evidence))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, pplreg.PplregError):
            return f"pplreg: error: {excinfo.value}"
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = (report for group in terminalreporter.stats.values() for report in group)
    properties = (each for report in reports for each in getattr(report, "user_properties", ()))
    for text in dict.fromkeys(text for name, text in properties if name == _NOTE):
        terminalreporter.write_line(f"{_NOTE}: {text}")
