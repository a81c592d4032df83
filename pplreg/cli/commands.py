"""From parsed arguments to a workflow, and from its result to reports and an exit code."""

import math
import sys
from argparse import Namespace
from pathlib import Path

from pplreg.cli import outputs, streams
from pplreg.cli.parser import SETTING_FLAGS
from pplreg.commands.options import Options, flag_words
from pplreg.commands.workspace import Workspace
from pplreg.core.errors import PplregError, UsageError
from pplreg.core.result import Result
from pplreg.core.trace import Trace
from pplreg.inputs.suite import Suite, load_suite, single_case
from pplreg.report import annotations, listing, saving, terminal
from pplreg.report.progress import TerminalProgress
from pplreg.store.results import load_result


def _suite(arguments: Namespace) -> tuple[Suite | None, list[str]]:
    """The suite, and the words that name it again. Some commands make their own cases."""
    if arguments.command == "explore":
        return None, []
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
            for word in ([flags[name]] if isinstance(value, bool) else flag_words(flags[name], value))
        ]
        return single_case(model, **given), [
            *(flag_words("-m", model) if model.startswith("-") else [model]),
            *words,
        ]
    if arguments.command in ("score", "ladder"):
        raise UsageError(f"name a model, as in `pplreg {arguments.command} model.gguf -f wiki.test.raw`")
    if flags:
        raise UsageError(
            f"{next(iter(flags.values()))} goes with a MODEL. For a suite, set it in the suite's file."
        )
    if arguments.command == "speed":
        return None, []
    return load_suite("default" if named is None else named), flag_words("--suite", named) if named else []


def _options(arguments: Namespace, suite_words: list[str]) -> Options:
    given = {name: getattr(arguments, name, None) for name in Options.model_fields}
    return Options.of(**given | {"suite_arguments": suite_words})


def _score(workspace: Workspace, suite: Suite) -> Result:
    from pplreg.commands.score import score

    means: list[float] = []

    def show(batch: Trace) -> None:
        means.extend(batch.nll.mean(axis=1).tolist())
        workspace.progress.tick(f"[{len(means)}]{math.exp(min(sum(means) / len(means), 700)):.4f}")

    return score(workspace, suite, show)


def _measure(arguments: Namespace, workspace: Workspace, suite: Suite | None) -> Result:
    """Each workflow is imported only when it is asked for."""
    if arguments.command == "speed":
        from pplreg.commands.speed import speed

        return speed(workspace, suite, arguments.duration, arguments.max_slowdown)
    if suite is None:
        from pplreg.commands.explore import explore

        return explore(workspace, arguments.duration, arguments.seed, arguments.output)
    match arguments.command:
        case "score":
            return _score(workspace, suite)
        case "check":
            from pplreg.commands.check import check

            return check(workspace, suite)
        case "refresh":
            from pplreg.commands.refresh import refresh

            return refresh(workspace, suite)
        case "variance":
            from pplreg.commands.variance import Hunt, variance

            return variance(
                workspace,
                suite,
                Hunt(arguments.runs, arguments.duration, arguments.load, arguments.vary_threads),
            )
        case "locate":
            from pplreg.commands.locate import locate

            return locate(workspace, suite, arguments.budget)
        case _:
            from pplreg.commands.ladder import ladder

            return ladder(workspace, suite, None if arguments.types is None else arguments.types.split(","))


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
    return accept(merge(results), Options.of(baselines=arguments.baselines).baselines)


def _doctor(arguments: Namespace) -> int:
    from pplreg.commands.doctor import doctor

    with TerminalProgress() as progress, Workspace(_options(arguments, []), progress) as workspace:
        lines = doctor(workspace)
    console = terminal.make_console()
    for line in lines:
        text = f"{line.topic:14}{'REFUSED: ' if line.problem else ''}{line.text}"
        for part in text.split("\n"):
            terminal.line(console, part, "red" if line.problem else None)
    return 125 if any(line.problem for line in lines) else 0


def _deliver(result: Result, arguments: Namespace, paths: dict[str, Path]) -> int:
    """A report that cannot be written spoils a pass, but never hides a failure."""
    errors = [str(error) for error in saving.save(result, paths)]
    try:
        terminal.show(result, terminal.make_console(), arguments.verbose)
        streams.command_the_runner(annotations.render(result) if arguments.annotations else "")
    except OSError as error:
        streams.silence(sys.stdout)
        if isinstance(error, BrokenPipeError) and not errors:
            return result.exit_code or streams.BROKEN_PIPE
        errors.append(f"cannot write to standard output: {error.strerror}")
    for text in errors:
        print(f"pplreg: error: {text}", file=sys.stderr)
    return result.exit_code or (PplregError.exit_code if errors else 0)


def run(arguments: Namespace) -> int:
    if arguments.command == "doctor":
        return _doctor(arguments)
    if arguments.command == "list":
        listed = load_suite("default" if arguments.suite is None else arguments.suite)
        listing.show(listed.select(arguments.select or (), arguments.shard), terminal.make_console())
        return 0
    if arguments.command == "init":
        from pplreg.commands.init import init

        print(init(arguments.models, arguments.quantize, arguments.output))
        return 0
    paths = outputs.report_paths(arguments)
    if getattr(arguments, "results", None):
        result = _from_saved(arguments)
    else:
        suite, words = _suite(arguments)
        with TerminalProgress() as progress, Workspace(_options(arguments, words), progress) as workspace:
            result = _measure(arguments, workspace, suite)
    return _deliver(result, arguments, paths)
