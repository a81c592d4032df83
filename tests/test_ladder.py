import numpy as np
import pytest
from test_statistics import Simulation

import pplreg
from pplreg.commands import ladder
from pplreg.core.result import Rung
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


def test_the_size_of_the_scratch_file_does_not_matter(tiny, monkeypatch):
    at_once = pplreg.ladder(tiny, ["F32", "Q4_0"], **SMALL).rungs[1]
    monkeypatch.setattr(ladder, "_SCRATCH_BYTES", 1)
    in_windows = pplreg.ladder(tiny, ["F32", "Q4_0"], **SMALL).rungs[1]
    assert in_windows.kl_divergence == at_once.kl_divergence > 0.01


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
