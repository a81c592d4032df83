"""Runs pplreg and llama-perplexity as whole processes, in turn."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

import psutil

from pplreg.core.case import WIKITEXT
from pplreg.engine.machine import default_threads
from pplreg.inputs.corpus import load_corpus
from pplreg.store.files import cache_dir

PPLREG = [sys.executable, "-m", "pplreg"]


@dataclass(frozen=True)
class Outcome:
    seconds: float
    ppl: float | None
    peak_bytes: int


def _resident(process):
    try:
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    except psutil.Error:
        return 0


def run(command, watch_memory=False, **where):
    """Memory is the largest sum over the process and its children, sampled every 10 ms."""
    with tempfile.TemporaryFile("w+") as output:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(
            [str(word) for word in command], stdout=output, stderr=subprocess.STDOUT, **where
        )
        while watch_memory and process.poll() is None:
            peak = max(peak, _resident(process))
            time.sleep(0.01)
        code = process.wait()
        seconds = time.perf_counter() - started
        output.seek(0)
        text = output.read()
    assert code == 0, text[-2000:]
    found = re.search(r"Final estimate: PPL = ([\d.]+)", text)
    return Outcome(seconds, found and float(found[1]), peak)


def median_seconds(outcomes):
    return statistics.median(outcome.seconds for outcome in outcomes)


def commands(runner, model, *flags):
    """Ours and the peer's, with the same build, model, text and flags."""
    text = cache_dir("scratch") / "wiki.test.raw"
    text.write_text(load_corpus(WIKITEXT).text + "\n", encoding="utf-8")
    shared = ["-m", model, "-f", text, "-t", default_threads(), *flags]
    peer, options = runner.engines.tested.build.tool("llama-perplexity"), runner.options
    engine = ["--engine", options.engine, *(["--headers", options.headers] if options.headers else [])]
    offload = ["-dev", "none"] if runner.engines.tested.backend == "cpu" else ["-ngl", "999"]
    return [*PPLREG, "score", *engine, "--backend", runner.engines.tested.backend, *shared], [
        peer,
        *offload,
        *shared,
    ]


def in_turn(benchmark, rounds, ours, peer):
    """pytest-benchmark times ours; the peer runs just before each round, untimed by it."""
    mine, theirs = [], []
    run([*ours, "--chunks", "1"])  # hashes the model, and compiles the bridge
    benchmark.pedantic(lambda: mine.append(run(ours)), setup=lambda: theirs.append(run(peer)), rounds=rounds)
    benchmark.extra_info["peer_seconds"] = median_seconds(theirs)
    # Both print four decimals. Where perplexity is in the thousands, that is beyond float32's reach.
    assert abs(mine[0].ppl - theirs[0].ppl) <= max(1.01e-4, 1e-6 * theirs[0].ppl)
    return median_seconds(mine), median_seconds(theirs)
