import ctypes
import math
import re
import zlib

import numpy as np
import pytest

import pplreg
from pplreg.engine import native
from pplreg.engine.child import tokenizing
from pplreg.engine.child.divergence import LogitExchange
from pplreg.engine.child.library import load_reducer
from pplreg.engine.child.scoring import BatchFigures
from pplreg.inputs.identity import model_facts
from pplreg.inputs.zoo.generate import generate
from pplreg.inputs.zoo.recipe import recipe_of


def reduce(logits, targets, vectorized=True, exchange=None):
    tokens = np.array([[0, *targets[:-1]]], np.int32)
    figures = BatchFigures(tokens, 0, logits.shape[1])
    if exchange:
        exchange.join(figures.struct, range(1))
    slots = np.arange(len(logits))
    reducer = load_reducer(native.compile_reducer(vectorized))
    reducer.pr_reduce(ctypes.byref(figures.struct), logits.ctypes.data, slots.ctypes.data, 0, len(logits))
    return figures.trace()


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


@pytest.mark.parametrize("vocabulary", [5, 31, 32, 1000, 50257])
def test_reducer_agrees_with_float64(vocabulary):
    random = np.random.default_rng(vocabulary)
    logits = (random.normal(size=(9, vocabulary)) * 6 - 80).astype(np.float32)
    targets = random.integers(vocabulary, size=9)
    trace, exact = reduce(logits, targets), log_softmax(logits)[:-1]
    np.testing.assert_allclose(trace.nll[0], -exact[np.arange(8), targets[:-1]], rtol=2e-7, atol=1e-6)
    np.testing.assert_allclose(trace.entropy[0], -(np.exp(exact) * exact).sum(axis=1), atol=3e-6)
    np.testing.assert_array_equal(trace.top_ids[0], np.argsort(-exact, kind="stable")[:, :5])
    np.testing.assert_allclose(trace.top_logprobs[0], -np.sort(-exact)[:, :5], rtol=2e-7, atol=1e-6)
    narrow = reduce(logits, targets, vectorized=False)
    assert (narrow.digests, narrow.nll.tobytes()) == (trace.digests, trace.nll.tobytes())


def test_one_ulp_in_any_logit_changes_the_digest():
    logits = np.random.default_rng(0).normal(size=(3, 70)).astype(np.float32)
    digests = {reduce(logits, [0, 0, 0]).digests}
    for index in range(logits.size):
        changed = logits.copy()
        changed.view(np.int32).flat[index] += 1
        digests.add(reduce(changed, [0, 0, 0]).digests)
    assert len(digests) == logits.size + 1


@pytest.mark.parametrize(
    ("value", "row", "finite"),
    [(np.nan, 0, False), (np.inf, 1, False), (np.nan, 2, False), (-np.inf, 0, True)],
)
def test_nonfinite_logits_show_unless_they_only_mask_a_token(value, row, finite):
    logits = np.zeros((3, 40), np.float32)
    logits[row, 37] = value
    assert (reduce(logits, [1, 1, 1]).first_nonfinite() is None) == finite


def test_divergence_agrees_with_float64(tmp_path):
    random = np.random.default_rng(1)
    reference = (random.normal(size=(3, 5003)) * 4).astype(np.float32)
    other = reference + random.normal(size=(3, 5003)).astype(np.float32) / 5 + 3
    exact = (np.exp(log_softmax(reference)) * (log_softmax(reference) - log_softmax(other))).sum(-1)
    (path := tmp_path / "logits").write_bytes(bytes(2 * reference.nbytes))
    for logits in (reference, other):
        exchange = LogitExchange(path, logits is reference, 1, *logits.shape)
        reduce(logits, [0, 0, 0], exchange=exchange)
    assert exchange.divergence[0] == pytest.approx(exact, rel=1e-4)


def test_score_prints_chunks_running_means_and_the_estimate(cli, tiny, small):
    done = cli("score", "-m", tiny, *small)
    case = done.case()
    first, second = (chunk["ppl"] for chunk in case["chunks"])
    assert done.code == 0 and "verdict" not in case
    assert re.search(rf"^ +2 +{second:.4f}$", done.out, re.MULTILINE)
    assert f"[1]{first:.4f},[2]{math.sqrt(first * second):.4f}," in done.out
    assert f"Final estimate: PPL = {case['ppl']:.4f} +/- {case['ppl_error']:.5f}" in done.out
    run = case["provenance"]["run"]
    assert (run["backend"], run["layers_offloaded"], run["threads"]) == ("cpu", 0, 1)


@pytest.mark.parametrize(
    "recipe",
    list(map(recipe_of, ["tiny", "tiny?adds_bos=false", "recurrent", "moe"])),
    ids=["bos", "no-bos", "recurrent", "experts"],
)
def test_every_way_to_batch_scores_the_same_tokens(recipe, tmp_path):
    generate(recipe, model := tmp_path / "model.gguf")
    ways = [
        {"batch_size": 33},
        {"batch_size": 70, "ubatch_size": 20},
        {"batch_size": 7},
        {"batch_size": 66, "step": 3},
    ]
    cases = [
        pplreg.score(model, "sample", ctx_size=33, chunks=3, threads=1, backend="cpu", **way).cases[0]
        for way in ways
    ]
    assert cases[0].trace.nll.shape == (3, 16) and cases[0].trace.nll.std() > 0.5
    for case in cases[1:]:
        np.testing.assert_allclose(case.trace.nll, cases[0].trace.nll, atol=0.02)


def test_threads_leave_the_bits_alone():
    one, three = (
        pplreg.score(
            "generated://vocab150k", "sample", ctx_size=32, batch_size=32, chunks=1, threads=n, backend="cpu"
        )
        .cases[0]
        .trace
        for n in (1, 3)
    )
    assert (one.digests, one.nll.tobytes()) == (three.digests, three.nll.tobytes())


def test_a_split_model_is_the_same_model(cli, tiny, small, tmp_path):
    generate(recipe_of("tiny"), tmp_path / "split.gguf", tensors_per_file=8)
    parts = sorted(tmp_path.glob("split-*.gguf"))
    assert len(parts) == 3 and model_facts(parts[0]).weights == model_facts(tiny).weights
    assert cli("score", parts[1], *small).case()["chunks"] == cli("score", tiny, *small).case()["chunks"]
    parts[2].unlink()
    done = cli("score", parts[0], *small)
    assert done.code == 125 and parts[2].name in done.text


def words(text):
    return np.array([1, *(zlib.crc32(word.encode()) >> 1 for word in re.findall(r" ?\w{1,4}|\W", text))])


@pytest.mark.parametrize("needed", [1, 9000, None])
@pytest.mark.parametrize("repeats", [False, True])
def test_windows_tokenize_as_the_whole_text_does(needed, repeats):
    letters = np.random.default_rng(0).choice(list("abcdefg \n\u00e9"), 300_000)
    text, lengths = "".join(letters[:100]) * 3000 if repeats else "".join(letters), []
    tokens = tokenizing.tokenize(lambda part: lengths.append(len(part)) or words(part), text, needed)
    np.testing.assert_array_equal(tokens, words(text)[:needed])
    assert max(lengths) == (
        tokenizing.WINDOW if not repeats else 2 * tokenizing.WINDOW if needed else len(text)
    )
