"""The float64 references: against ggml, by their own properties, and as `locate`'s witness."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from pplreg.exact.audit import audit

from pplreg.commands.locate.against_exact import audit_ops
from pplreg.commands.locate.probe import Budget, Probe
from pplreg.commands.options import Options
from pplreg.commands.workspace import Workspace
from pplreg.core.result import Result
from pplreg.engine.protocol import Watch
from pplreg.exact import products
from pplreg.exact.call import Call, Operand
from pplreg.exact.table import DEFINITIONS
from pplreg.inputs.suite import single_case
from pplreg.store.files import shipped

SEVERAL = {"batch_size": 32, "chunks": 2}
# Together these run every op of the table.
MODELS = {
    "qwen4": SEVERAL,
    "qwen3.5": {"cache_op": "rewind"},
    "kimi-linear": {},
    "deepseek4": {},
    "mistral4": {},
    "minimax3": {},
    "gemma3n": {},
    "gemma4": {"flash_attn": "off"},
    "gpt-oss": {"quantize": "MXFP4_MOE", "cache_type_k": "q4_0", "cache_type_v": "q8_0"},
    "apertus": {"quantize": "Q4_K_M", "rope_scaling": "yarn", "rope_scale": 4.0, "cache_op": "shift"},
    "bloom": {"quantize": "BF16", "flash_attn": "off"},
    "smallthinker": {"cache_type_k": "f8_e4m3", "cache_type_v": "f8_e4m3", "step": 1},
    "mamba2": SEVERAL,
    "rwkv6": SEVERAL,
    "rwkv7": SEVERAL,
    "qrwkv6": {},
}
random = np.random.default_rng(0)


def audited(workspace, model, change=lambda node: node, **keys):
    given = {
        "corpus": "sample",
        "ctx_size": 16,
        "batch_size": 16,
        "chunks": 1,
        "threads": 1,
        "flash_attn": "on",
    }
    prepared = workspace.prepare(*single_case(f"generated://{model}", **given | keys).cases)
    probe = Probe(workspace, prepared.engine, prepared.job, prepared, prepared.batches[0])
    nodes = [change(node) for node in probe.watch(Watch(frozenset(), list_nodes=True))[1].nodes]
    audit_ops(probe, nodes, result := Result(command="locate", suite=model), Budget(0))
    probe.restart()
    return {node.op for node in nodes}, result


def test_each_reference_agrees_with_ggml():
    seen = set()
    with Workspace(Options.of(backend="cpu")) as workspace:
        for model, keys in MODELS.items():
            ops, result = audited(workspace, model, **keys)
            assert (result.culprits, result.notes[1:]) == ([], []), model
            seen |= ops
    assert seen == set(DEFINITIONS)


def test_every_op_of_the_shipped_baselines_has_a_reference():
    packs = shipped("baselines").glob("*/fixed/cases.jsonl")
    runs = [json.loads(line)["provenance"]["run"] for path in packs for line in path.read_text().splitlines()]
    ops = {op.partition("(")[0] for run in runs for ops in run["ops"].values() for op in ops}
    assert ops == set(DEFINITIONS)


@pytest.mark.parametrize(
    ("fault", "keys", "op"),
    [
        ("scale", {}, "SWIGLU"),
        ("late-decode", {"ctx_size": 64, "batch_size": 64, "step": 1, "score_from": 50}, "ROPE"),
        ("softmax-loss", {"flash_attn": "off"}, "SOFT_MAX"),
        ("rounding", {}, None),
    ],
)
def test_one_engine_alone_shows_its_wrong_op(faulty, monkeypatch, fault, keys, op):
    monkeypatch.setenv("FAULT", fault)
    monkeypatch.setattr(Budget, "left", 60)
    with Workspace(Options.of(backend="cpu", engine=faulty)) as workspace:
        assert [found.op for found in audited(workspace, "tiny", **keys)[1].culprits] == ([op] if op else [])


def test_an_op_that_is_laid_out_otherwise_is_listed_and_never_blamed(faulty, monkeypatch):
    monkeypatch.setenv("FAULT", "softmax-loss")
    with Workspace(Options.of(backend="cpu", engine=faulty)) as workspace:
        result = audited(
            workspace,
            "tiny",
            lambda node: replace(node, layout="another") if node.op == "SOFT_MAX" else node,
            flash_attn="off",
        )[1]
    assert result.culprits == [] and result.notes[-1].endswith("fits this engine: SOFT_MAX")


def test_locate_names_the_pinned_engines_repacking_fault(cli):
    done = cli("locate", "-k", "zoo-known-repack-one-latent-head", "--budget", 5)
    if not re.fullmatch(r"cpu-x86_64-avx-avx2-f16c-fma", done.json["platform"]):
        pytest.skip("the fault is known of the AVX2 kernels")
    (culprit,) = done.json["culprits"]
    assert (done.code, culprit["op"], culprit["weight_type"]) == (1, "MUL_MAT", "q4_0")
    assert "against exact arithmetic" in culprit["finding"]


def call(op, sources, shape, parameters=()):
    """Parameters are given by their place; a float is stored as one."""
    stored = np.zeros(16, np.int32)
    for at, value in dict(parameters).items():
        stored.view(np.float32 if isinstance(value, float) else np.int32)[at] = value
    operands = tuple(None if source is None else Operand.of(source) for source in sources)
    return Call(op, operands, stored.tobytes(), shape)


def compute(*arguments):
    return DEFINITIONS[arguments[0]].reference(call(*arguments))


@pytest.mark.parametrize("mode", [0, 2])
def test_rope_can_be_undone_and_depends_on_distance_alone(mode):
    x, parameters = random.normal(size=(1, 2, 3, 16)), {1: 12, 2: mode, 5: 1e4, 6: 0.5, 8: 1.0, 15: 2}

    def turned(op, values, *positions):
        return compute(op, [values, np.array(positions)], x.shape, parameters)

    np.testing.assert_allclose(turned("ROPE_BACK", turned("ROPE", x, 3, 900), 3, 900), x, atol=1e-12)
    near, far, apart = (turned("ROPE", x, *at)[0].prod(0).sum(-1) for at in ((3, 8), (103, 108), (3, 9)))
    assert np.allclose(near, far) and not np.allclose(near, apart)


def test_flash_attention_is_its_three_plain_ops():
    q, k, v = (random.normal(size=shape) for shape in ((2, 6, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)))
    mask, sinks = np.where(np.tri(5, 7), -random.random((5, 7)), -np.inf), random.normal(size=6)
    scores = compute("MUL_MAT", [k, q], (2, 6, 5, 7))
    weights = compute("SOFT_MAX", [scores, mask, sinks], scores.shape, {0: 0.3, 1: 8.0})
    plain = compute("MUL_MAT", [v.mT, weights], (2, 6, 5, 4)).swapaxes(1, 2)
    np.testing.assert_allclose(
        compute("FLASH_ATTN_EXT", [q, k, v, mask, sinks], plain.shape, {0: 0.3, 1: 8.0}), plain
    )


@pytest.mark.parametrize(
    ("op", "inputs"), [("GATED_DELTA_NET", 5), ("GATED_LINEAR_ATTN", 4), ("RWKV_WKV7", 6)]
)
def test_a_scan_may_stop_and_go_on_from_its_state(op, inputs):
    values, first = random.normal(size=(inputs, 1, 6, 2, 4)) / 2, random.normal(size=(1, 2, 4, 4))

    def scan(tokens, state):
        rows = compute(op, [*values[:, :, tokens], state], (), {0: 1.0 if inputs == 4 else 1})
        return rows[:-4], rows[-4:].reshape(first.shape)

    (early, middle), (whole, last) = scan(slice(4), first), scan(slice(6), first)
    late, resumed = scan(slice(4, 6), middle)
    assert np.allclose(np.concatenate([early, late]), whole) and np.allclose(resumed, last)


def test_a_tie_may_be_broken_either_way_but_an_order_must_be_right():
    sorting = call("ARGSORT", [np.array([2.0, 5.0, 2.0])], (1, 1, 1, 3), {0: 1})
    errors = [audit(sorting, Operand.of(order))[0] for order in ([1, 0, 2], [1, 2, 0], [0, 1, 2], [1, 0, 7])]
    assert [error is not None for error in errors] == [False, False, True, True]


def test_a_large_matrix_is_sampled_at_its_edges_and_at_every_place_of_a_tile():
    weights = Operand("q4_0", (1, 1, 150_000, 4096), np.empty(0))
    rows = products.sampled_rows(Call("MUL_MAT", (weights,), b"", (1, 1, 64, 150_000)))
    assert rows.size < 1200 and {0, 149_999} <= set(rows) and len(set(rows[32:-32] % 256)) == 256
