"""Speed and memory targets, each measured beside llama-perplexity in one run."""

import statistics
from contextlib import closing
from dataclasses import replace

import pytest

from benchmarks.speed.processes import PPLREG, commands, in_turn, median_seconds, run
from pplreg.core.case import WIKITEXT
from pplreg.core.runs import Job
from pplreg.core.settings import Settings
from pplreg.engine.machine import default_threads
from pplreg.inputs.corpus import load_corpus
from pplreg.inputs.suite import load_suite

SMOLLM2 = load_suite("default").select(["smollm2-q4_0"])[0].model
TRACE_BYTES_PER_TOKEN = 56


def decoding_alone(runner, model, settings):
    """The seconds spent inside the engine's decode calls: the limit for any scorer."""
    engine = runner.engines.tested
    tokens = runner.prepare.chunks(engine, model, load_corpus(WIKITEXT), settings, settings.chunks)
    job = Job(model.path, replace(settings, threads=default_threads()), engine.backend)
    with closing(engine.worker(job.backend == "cpu")) as worker:
        worker.open(job)
        return worker.score(tokens, settings.batches(len(tokens)))[1].decode_seconds


@pytest.fixture
def race(runner, benchmark, pytestconfig, target):
    def measure(title, model, settings, least):
        flags = ["-ub", settings.ubatch_size, *(["--chunks", settings.chunks] if settings.chunks else [])]
        ours, peer = in_turn(
            benchmark, pytestconfig.getoption("rounds"), *commands(runner, model.path, *flags)
        )
        limit = benchmark.extra_info["decoding_alone_seconds"] = decoding_alone(runner, model, settings)
        figures = f"pplreg {ours:.2f} s, llama-perplexity {peer:.2f} s, decoding alone {limit:.2f} s"
        target(f"{title}: {peer / ours:.2f} times as fast, target {least} ({figures})", peer / ours >= least)

    return measure


@pytest.mark.parametrize(("ubatch", "least"), [(2048, 1.6), (512, 1.3)])
def test_all_of_wikitext(runner, gpu, race, ubatch, least):
    race(
        f"SmolLM2 Q4_0, ubatch {ubatch}",
        runner.models.get(SMOLLM2, "Q4_0"),
        Settings(ubatch_size=ubatch),
        least,
    )


def test_large_vocabulary(runner, gpu, race):
    race("vocabulary 150,000", runner.models.get("generated://vocab150k", "F16"), Settings(chunks=592), 2)


def test_compare_against_two_passes(runner, gpu, target, pytestconfig, tmp_path):
    base, other = (runner.models.get(SMOLLM2, weights).path for weights in ("F16", "Q4_0"))
    ours, first = commands(runner, base)
    ours = [*PPLREG, "compare", other, *ours[len(PPLREG) + 1 :]]
    logits = ["--kl-divergence-base", tmp_path / "logits"]
    second = [*commands(runner, other)[1], *logits, "--kl-divergence"]
    run([*ours, "--chunks", 1])  # hashes the models, and compiles the bridge
    rounds = [
        (run([*first, *logits]).seconds + run(second).seconds, run(ours).seconds)
        for _ in range(pytestconfig.getoption("rounds"))
    ]
    peer, mine = map(statistics.median, zip(*rounds, strict=True))
    figures = f"pplreg {mine:.2f} s, llama-perplexity {peer:.2f} s"
    target(f"compare: {peer / mine:.2f} times as fast, target 3 ({figures})", peer >= 3 * mine)


def test_where_the_engine_is_the_limit(runner, race):
    if runner.engines.tested.backend != "cpu":
        pytest.skip("this target is for the CPU")
    race("CPU, 16 chunks", runner.models.get(SMOLLM2, "Q4_0"), Settings(chunks=16), 0.97)


def test_peak_memory(runner, target):
    model = runner.models.get("generated://vocab150k", "F16")
    ours, peer = (
        run(c, watch_memory=True).peak_bytes for c in commands(runner, model.path, "-c", 8192, "--chunks", 1)
    )
    figures = f"pplreg {ours / 1e9:.2f} GB, llama-perplexity {peer / 1e9:.2f} GB"
    target(
        f"peak memory, context 8,192: {ours / peer:.2f} of the peer's, target 0.5 ({figures})",
        ours < peer / 2,
    )


def test_ten_times_the_chunks(runner, target):
    model = runner.models.get("generated://tiny", "F16")
    few, many = (run(commands(runner, model.path, "--chunks", n)[0], watch_memory=True) for n in (100, 1000))
    growth, traces = many.peak_bytes - few.peak_bytes, 900 * 255 * TRACE_BYTES_PER_TOKEN
    target(
        f"ten times the chunks: {many.seconds / few.seconds:.1f} times the time, target 10",
        many.seconds <= 10 * few.seconds,
    )
    target(
        f"ten times the chunks: {growth / 1e6:.1f} MB more, target {traces / 1e6:.1f} MB (the traces)",
        growth <= traces,
    )


def test_help(benchmark, target):
    outcomes = []
    benchmark.pedantic(lambda: outcomes.append(run([*PPLREG, "--help"])), rounds=10)
    target(f"--help: {median_seconds(outcomes):.2f} s, target 0.3", median_seconds(outcomes) <= 0.3)
