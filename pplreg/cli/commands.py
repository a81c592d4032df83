"""From parsed arguments to a workflow, and from its result to reports and an exit code."""

import math
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from pplreg.cli.parser import REPORTS, SETTING_FLAGS
from pplreg.commands.lab import Lab
from pplreg.commands.options import Options
from pplreg.core.errors import UsageError
from pplreg.core.result import Result, load_result
from pplreg.core.trace import Trace
from pplreg.inputs.suite import Suite, load_suite, single_case
from pplreg.report import saving, terminal
from pplreg.report.progress import TerminalProgress


def _suite(arguments: Namespace) -> tuple[Suite, list[str]]:
    """The suite, and the words that name it again."""
    if arguments.model and arguments.model_flag:
        raise UsageError("the model is named twice. Drop one of MODEL and -m.")
    model, named = arguments.model or arguments.model_flag, getattr(arguments, "suite", None)
    given = {name: value for name in SETTING_FLAGS if (value := getattr(arguments, name)) is not None}
    if given.get("chunks") == -1:  # llama-perplexity's way to say "the default"
        del given["chunks"]
    flags = {name: SETTING_FLAGS[name][0][0] for name in given}
    if model and named:
        raise UsageError("a MODEL stands for a suite of one case. Drop it, or drop --suite.")
    if model:
        if arguments.command == "ladder" and "quantize" in given:
            raise UsageError("a ladder takes its types from --types. Drop --quantize.")
        words = [
            word
            for name, value in given.items()
            for word in (flags[name], str(value))[: 2 if value is not False else 1]
        ]
        return single_case(model, **given), [model, *words]
    if arguments.command in ("score", "ladder"):
        raise UsageError(f"name a model, as in `pplreg {arguments.command} model.gguf -f wiki.test.raw`")
    if flags:
        raise UsageError(
            f"{next(iter(flags.values()))} goes with a MODEL. For a suite, set it in the suite's file."
        )
    return load_suite("default" if named is None else named), ["--suite", named] if named else []


def _options(arguments: Namespace, suite_words: list[str]) -> Options:
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Options)}
    for name, value in given.items():
        if value == "":  # as from an unset shell variable, which must not quietly mean the default
            raise UsageError(
                f"--{'file' if name == 'corpus' else name} is empty. Give it a value, or drop it."
            )
    given |= {"select": tuple(given["select"] or ()), "suite_arguments": tuple(suite_words)}
    return Options(**{name: value for name, value in given.items() if value is not None})


def _score(lab: Lab, suite: Suite) -> Result:
    from pplreg.commands.score import score

    means: list[float] = []

    def show(batch: Trace) -> None:
        means.extend(batch.nll.mean(axis=1).tolist())
        lab.progress.tick(f"[{len(means)}]{math.exp(min(sum(means) / len(means), 700)):.4f}")

    return score(lab, suite, show)


def _measure(arguments: Namespace, lab: Lab, suite: Suite) -> Result:
    """Each workflow is imported only when it is asked for."""
    match arguments.command:
        case "score":
            return _score(lab, suite)
        case "check":
            from pplreg.commands.check import check

            return check(lab, suite)
        case "refresh":
            from pplreg.commands.refresh import refresh

            return refresh(lab, suite)
        case "variance":
            from pplreg.commands.variance import Hunt, variance

            return variance(
                lab, suite, Hunt(arguments.runs, arguments.duration, arguments.load, arguments.vary_threads)
            )
        case "locate":
            from pplreg.commands.locate import locate

            return locate(lab, suite, arguments.budget)
        case _:
            from pplreg.commands.ladder import ladder

            return ladder(lab, suite, None if arguments.types is None else arguments.types.split(","))


def _from_saved(arguments: Namespace) -> Result:
    from pplreg.commands.merge import merge
    from pplreg.commands.refresh import accept

    results = [load_result(path) for path in arguments.results]
    if arguments.command == "report":
        return merge(results)
    if any(
        (
            arguments.suite,
            arguments.select,
            arguments.shard,
            arguments.model,
            arguments.model_flag,
            arguments.engine,
        )
    ):
        raise UsageError("--from accepts a whole saved run. Drop the options that choose cases or an engine.")
    if len({result.platform for result in results}) > 1:
        raise UsageError("these results are from several platforms. Accept one platform at a time.")
    return accept(merge(results), arguments.baselines)


def _doctor(arguments: Namespace) -> int:
    from pplreg.commands.doctor import doctor

    with TerminalProgress() as progress, Lab(_options(arguments, []), progress) as lab:
        findings = doctor(lab)
    console = terminal.make_console()
    for finding in findings:
        text = f"{finding.topic:14}{'REFUSED: ' if finding.problem else ''}{finding.text}"
        for part in text.split("\n"):
            terminal.line(console, part, "red" if finding.problem else None)
    return 125 if any(finding.problem for finding in findings) else 0


def _report_paths(arguments: Namespace) -> dict[str, Path]:
    paths = {kind: path for kind in REPORTS if (path := getattr(arguments, kind))}
    for kind, path in paths.items():  # found out now, not after minutes of scoring
        if (
            path.is_dir()
            or not next(parent for parent in path.absolute().parents if parent.exists()).is_dir()
        ):
            raise UsageError(f"--{kind.replace('_', '-')} {path} cannot be a file. Name another.")
    return paths


def run(arguments: Namespace) -> int:
    if arguments.command == "doctor":
        return _doctor(arguments)
    if arguments.command == "init":
        from pplreg.commands.init import init

        print(init(arguments.models, arguments.quantize, arguments.output))
        return 0
    paths = _report_paths(arguments)
    if getattr(arguments, "results", None):
        result = _from_saved(arguments)
    else:
        suite, words = _suite(arguments)
        with TerminalProgress() as progress, Lab(_options(arguments, words), progress) as lab:
            result = _measure(arguments, lab, suite)
    try:
        saving.save(result, paths)
    finally:
        terminal.show(result, terminal.make_console())
    if arguments.annotations:
        from pplreg.report.annotations import render

        print(render(result), end="")
    return result.exit_code
