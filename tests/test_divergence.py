"""`compare`, and `ladder`, which compares the precisions that it makes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from test_statistics import Simulation

import pplreg
from pplreg.commands import compare
from pplreg.core.result import Rung
from pplreg.engine.pool import EnginePool
from pplreg.judge import rungs

SMALL = {"corpus": "sample", "ctx_size": 64, "batch_size": 128, "chunks": 5, "threads": 1, "backend": "cpu"}


def test_rungs_are_ranked_by_divergence_from_the_most_precise(cli, tiny, small):
    done = cli("ladder", tiny, "--types", "q4_0,F16,Q8_0,BF16", *small)
    found = {rung["type"]: rung for rung in done.json["rungs"]}
    assert done.code == 0 and sorted(found, key=lambda name: found[name]["rank"]) == [
        "F16",
        "BF16",
        "Q8_0",
        "Q4_0",
    ]
    assert found["F16"]["reference"] and found["F16"]["kl_divergence"] < 1e-6
    coarse = found["Q4_0"]
    assert coarse["file_bytes"] < found["Q8_0"]["file_bytes"] and "q4_0" in coarse["tensor_types"]
    assert 0.4 < coarse["top_token_agreement"] < 1 and coarse["host_bytes"] > coarse["file_bytes"]
    assert coarse["ppl"] == cli("score", tiny, "--quantize", "Q4_0", *small).case()["ppl"]
    assert "####" in done.out


@pytest.mark.parametrize("way", ["in windows", "loaded in turn", "overlapped"])
def test_how_the_logits_are_passed_does_not_matter(tiny, monkeypatch, way):
    options = SMALL | {"chunks": 9}
    at_once = pplreg.ladder(tiny, ["F32", "Q4_0"], **options).divergences
    monkeypatch.setattr(compare, "_WINDOW_BYTES", {"short": 1, "long": 1})
    if way == "loaded in turn":
        monkeypatch.setattr(EnginePool, "has_memory", lambda *_: False)
    if way == "overlapped":
        monkeypatch.setattr(compare, "_overlaps", lambda _: True)
    assert pplreg.ladder(tiny, ["F32", "Q4_0"], **options).divergences == at_once
    assert at_once[0].kl.mean > 0.01


@pytest.mark.parametrize("model", ["llama", "gemma3", "qwen3.5"])
@pytest.mark.parametrize("more", [{}, {"kv_unified": True}, {"step": 20}])
def test_the_order_that_spares_sorting_gives_the_bits_of_score(model, more):
    options = SMALL | {"batch_size": 192, "ubatch_size": 50, "quantize": "Q4_0"} | more
    name = f"generated://{model}?hidden=64"
    compared = pplreg.compare(name, name, **options)
    assert compared.cases[0].trace.digests == pplreg.score(name, **options).cases[0].trace.digests
    assert compared.divergences[0].kl.max < 1e-6


def test_a_models_memory_leaves_out_the_scratch_file():
    name, options = "generated://tiny?vocabulary=30000", SMALL | {"ctx_size": 128}
    few, many = (pplreg.compare(name, name, **options | {"chunks": n}).rungs[1].host_bytes for n in (1, 30))
    assert abs(many - few) < 50e6  # the scratch file grows by 220 MB


def test_a_collapsed_rung_is_flagged_not_ranked():
    collapsed = pplreg.ladder("generated://tiny", ["F32", "Q1_0"], **SMALL).rungs[1]
    assert collapsed.rank is None and "collapsed" in collapsed.problem


def test_a_model_that_is_never_finite_has_no_reference(cli, tiny, small, faulty):
    done = cli("ladder", tiny, "--types", "F32,F16", *small, "--engine", faulty, fault="nan")
    assert done.code == 1 and [rung["rank"] for rung in done.json["rungs"]] == [None, None]


def test_an_implausibly_good_rung_is_flagged():
    simulation, rung = Simulation(0), Rung(type="Q4_0")
    trace = simulation.run()
    trace.nll[:] *= 0.5
    rungs.fill(rung, simulation.reference, trace, np.full(1, 0.1))
    assert "implausibly good" in rung.problem


@pytest.mark.parametrize("types", ["F16", "F16,Q9_9"])
def test_wrong_types_exit_2(cli, tiny, types):
    assert cli("ladder", tiny, "--types", types).code == 2


@pytest.fixture
def files(cli, tiny, quantized):
    """Three precisions of one model, in the test's folder."""
    for name, path in {"f32": tiny, "q8": quantized("Q8_0"), "q4": quantized("Q4_0")}.items():
        shutil.copy(path, f"{name}.gguf")
    return ["f32.gguf", "q4.gguf", "q8.gguf"]


def test_files_are_ranked_against_the_first(cli, files, small):
    done = cli("compare", *files, *small, "--markdown", "r.md", "--html", "r.html")
    assert done.code == 0 and [rung["rank"] for rung in done.json["rungs"]] == [1, 3, 2]
    coarse, fine = done.json["divergences"]
    assert coarse["kl"]["max"] > coarse["kl"]["p99"] > coarse["kl"]["median"] > 10 * fine["kl"]["max"] > 0
    alone = [cli("score", name, *small).case()["ppl"] for name in files[:2]]
    assert coarse["ppl_ratio"] == pytest.approx(alone[1] / alone[0])
    for text in (done.out, Path("r.md").read_text(), Path("r.html").read_text()):
        assert "KL 99.9%" in text and f"{coarse['ppl_ratio']:.5f}" in text


@pytest.mark.parametrize(
    "limit", [["--max-kl", 0.01], ["--max-kl-p99", 0.02], ["--min-same-top", 85], ["--max-ppl-change", 1e-4]]
)
def test_a_limit_fails_only_the_files_beyond_it(cli, files, small, limit):
    done = cli("compare", "f32.gguf", "q4.gguf", "./f32.gguf", *small, *limit)
    assert (done.code, list(done.verdicts.values())) == (1, [None, "regressed", None])
    assert f"is beyond {limit[0]}" in done.out


def test_two_builds_are_compared_on_one_file(cli, tiny, small, faulty):
    options = [tiny, *small, "--engine", faulty, "--against", "bundled", "--max-kl", 1e-6]
    sound = cli("compare", *options)
    assert sound.code == 0 and sound.json["divergences"][0]["kl"]["max"] < 1e-6
    for fault, verdict in {"scale": "regressed", "nan": "nonfinite", "softmax-abort": "crashed"}.items():
        done = cli("compare", *options, "-fa", "off", fault=fault)
        assert (done.code, list(done.verdicts.values())) == (1, [None, verdict])


def test_a_broken_reference_measures_nothing(cli, tiny, small, faulty):
    done = cli("compare", tiny, *small, "--against", faulty, fault="nan")
    assert done.code != 0 and not done.json.get("divergences") and "cannot serve as the reference" in done.out


def test_files_of_two_vocabularies_are_refused(cli, files, small):
    Path("other.gguf").write_bytes(Path("f32.gguf").read_bytes().replace(b"filler10", b"pillar10", 1))
    for other in ("other.gguf", "generated://tiny?vocabulary=300"):
        done = cli("compare", "f32.gguf", other, *small)
        assert done.code == 125 and "has another vocabulary than f32.gguf" in done.text


@pytest.mark.parametrize("words", [[], ["b.gguf", "--against", "bundled"], ["b.gguf", "--max-kl", "nan"]])
def test_compare_needs_one_thing_to_compare_and_real_limits(cli, tiny, words):
    assert cli("compare", tiny, *words).code == 2
