"""From parsed arguments to a workflow, and from its result to reports and an exit code."""

import math
import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from pplreg.cli import interrupts, outputs, streams
from pplreg.cli.parser import SETTING_FLAGS
from pplreg.core.errors import PplregError, UsageError
from pplreg.core.result import Result, Stopped, exit_code
from pplreg.core.trace import Trace
from pplreg.inputs.suite import Suite, load_suite, single_case
from pplreg.report import annotations, listing, saving, terminal
from pplreg.report.progress import TerminalProgress
from pplreg.runner.options import Options, flag_words
from pplreg.runner.runner import Runner
from pplreg.store.results import load_result


def _suite(arguments: Namespace) -> tuple[Suite | None, list[str]]:
    """The suite, and the words that name it again. Some commands make their own cases."""
    if arguments.command == "explore":
        return None, []
    if arguments.command == "compare" and arguments.model and arguments.model_flag:
        arguments.model, arguments.others = None, [arguments.model, *arguments.others]
    if arguments.model and arguments.model_flag:
        raise UsageError("the model is named twice. Drop one of MODEL, -m and -hf.")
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
    if arguments.command in ("score", "ladder", "compare"):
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


def _score(runner: Runner, suite: Suite) -> Result:
    from pplreg.commands.score import score

    means: list[float] = []

    def show(batch: Trace) -> None:
        means.extend(batch.nll.mean(axis=1).tolist())
        runner.progress.tick(f"[{len(means)}]{math.exp(min(sum(means) / len(means), 700)):.4f}")

    return score(runner, suite, show)


def _measure(arguments: Namespace, runner: Runner, suite: Suite | None) -> Result:
    """Each workflow is imported only when it is asked for."""
    if arguments.command == "speed":
        from pplreg.commands.speed import speed

        return speed(runner, suite, arguments.duration, arguments.max_slowdown, arguments.depth)
    if suite is None:
        from pplreg.commands.explore import explore

        return explore(runner, arguments.duration, arguments.seed, arguments.output)
    match arguments.command:
        case "score":
            return _score(runner, suite)
        case "check":
            from pplreg.commands.check import check

            return check(runner, suite)
        case "refresh":
            from pplreg.commands.refresh import refresh

            return refresh(runner, suite)
        case "variance":
            from pplreg.commands.variance import Hunt, variance

            return variance(
                runner,
                suite,
                Hunt(arguments.runs, arguments.duration, arguments.load, arguments.vary_threads),
            )
        case "locate":
            from pplreg.commands.locate import locate

            return locate(runner, suite, arguments.budget)
        case "compare":
            from pplreg.commands.compare import compare
            from pplreg.core.divergence import DivergenceLimits

            limits = {name: getattr(arguments, name) for name in DivergenceLimits.model_fields}
            return compare(runner, suite, arguments.others, DivergenceLimits.of(**limits))
        case _:
            from pplreg.commands.ladder import ladder

            return ladder(runner, suite, None if arguments.types is None else arguments.types.split(","))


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
            arguments.skip,
            arguments.shard,
            arguments.model,
            arguments.model_flag,
            arguments.engine,
        )
    ):
        raise UsageError("--from accepts a whole saved run. Drop the options that choose cases or an engine.")
    if len({result.platform for result in results}) > 1:
        raise UsageError("these results are from several platforms. Accept one platform at a time.")
    return accept(
        merge(results), Options.of(baselines=arguments.baselines, accept_failures=arguments.accept_failures)
    )


def _doctor(arguments: Namespace) -> int:
    from pplreg.commands.doctor import doctor

    with TerminalProgress() as progress, Runner(_options(arguments, []), progress) as runner:
        lines = doctor(runner)
    console = terminal.make_console()
    for line in lines:
        text = f"{line.topic:14}{'REFUSED: ' if line.problem else ''}{line.text}"
        for part in text.split("\n"):
            terminal.line(console, part, "red" if line.problem else None)
    return exit_code(*(PplregError(line.text) for line in lines if line.problem))


def _repro(arguments: Namespace) -> int:
    from pplreg.commands import repro

    saved, folder = load_result(arguments.result), arguments.output or repro.DEFAULT_FOLDER
    given = _options(arguments, []).model_dump(exclude_defaults=True)
    with TerminalProgress() as progress, Runner(repro.options_for(saved, **given), progress) as runner:
        exhibits = repro.repro(runner, saved, folder)
    console = terminal.make_console()
    for each in exhibits:
        terminal.line(console, each.title, "bold")
        for text in (
            *(f"  $ {command}" for command in each.commands),
            *(f"  {a}: {b}" for a, b in each.rows),
        ):
            terminal.line(console, text)
    terminal.line(console, f"wrote {folder}; its README.md is for an issue or a pull request")
    return exit_code()


def _deliver(result: Result, arguments: Namespace, paths: dict[str, Path], *raised: BaseException) -> int:
    """A report that cannot be written spoils a pass, but never hides a failure."""
    errors: list[Exception] = [*saving.save(result, paths)]
    try:
        terminal.show(result, terminal.make_console(), arguments.verbose)
        streams.command_the_runner(annotations.render(result) if arguments.annotations else "")
    except OSError as error:
        streams.silence(sys.stdout)
        closed = isinstance(error, BrokenPipeError)
        errors.append(error if closed else PplregError(f"cannot write to standard output: {error.strerror}"))
    for told in (each for each in errors if not isinstance(each, BrokenPipeError)):
        print(f"pplreg: error: {told}", file=sys.stderr)
    return exit_code(result, *errors, *raised)


def run(arguments: Namespace) -> int:
    if arguments.command == "doctor":
        return _doctor(arguments)
    if arguments.command == "repro":
        return _repro(arguments)
    if arguments.command == "cache":
        from pplreg.commands.cache import cache

        console = terminal.make_console()
        for text in cache(arguments.prune, arguments.limit):
            terminal.line(console, text)
        return exit_code()
    if arguments.command == "list":
        listed = load_suite("default" if arguments.suite is None else arguments.suite)
        listing.show(_options(arguments, []).cases(listed), terminal.make_console())
        return exit_code()
    if arguments.command == "init":
        from pplreg.commands.init import init

        print(init(arguments.models, arguments.quantize, arguments.output))
        return exit_code()
    paths = outputs.report_paths(arguments)
    if getattr(arguments, "results", None):
        return _deliver(_from_saved(arguments), arguments, paths)
    suite, words = _suite(arguments)
    with ExitStack() as afterwards:
        with TerminalProgress() as progress, Runner(_options(arguments, words), progress) as runner:
            try:
                result, raised = _measure(arguments, runner, suite), []
            except Stopped as stopped:
                afterwards.enter_context(interrupts.deadline_postponed())
                result, raised = stopped.result, [stopped]
        return _deliver(result, arguments, paths, *raised)
