"""The float64 references: against ggml, and by their own properties."""

import json
from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np
import pytest
from op_samples import call

from pplreg.core.audit import QUICK
from pplreg.core.backends import GPU_BACKENDS, NO_WAYS, Rounds
from pplreg.core.runs import AuditRequest
from pplreg.exact import products
from pplreg.exact.call import Call, Operand
from pplreg.exact.chain import Chain, Step, View
from pplreg.exact.pointwise import gelu
from pplreg.exact.rounding import to_bfloat
from pplreg.exact.table import DEFINITIONS
from pplreg.inputs.identity import stored_tensors
from pplreg.inputs.suite import single_case
from pplreg.runner.options import Options
from pplreg.runner.runner import Runner
from pplreg.store.files import shipped

CUDA = GPU_BACKENDS["cuda"].rounds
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
    "phi2": {
        **SEVERAL,
        "cache_op": "restore",
        "ubatch_size": 3,
        "flash_attn": "off",
    },  # graphs with no output
}
random = np.random.default_rng(0)


def test_each_reference_agrees_with_ggml():
    given = {
        "corpus": "sample",
        "ctx_size": 16,
        "batch_size": 16,
        "chunks": 1,
        "threads": 1,
        "flash_attn": "on",
    }
    seen = set()
    with Runner(Options.of(backend="cpu")) as runner:
        worker = runner.engines.tested.worker(on_cpu=True)
        for model, keys in MODELS.items():
            request = runner.prepare(*single_case(f"generated://{model}", **given | keys).cases).request()
            audit = worker.audit(AuditRequest(request, QUICK, stored_tensors(request.job.model)))
            assert [each for each in audit.readings if each.deviation.excess > 1] == [], model
            assert audit.unjudged == [], model
            seen |= {node.op for reading in audit.readings for node in reading.nodes}
    assert seen == set(DEFINITIONS)


def test_every_op_of_the_shipped_baselines_has_a_reference():
    packs = shipped("baselines").glob("*/fixed/cases.jsonl")
    lines = [json.loads(line) for path in packs for line in path.read_text().splitlines()]
    runs = [each["provenance"]["run"] for each in lines if "ppl" in each]
    ops = {op.partition("(")[0] for run in runs for ops in run["ops"].values() for op in ops}
    assert ops == set(DEFINITIONS)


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


def deviation(call, output):
    return Chain([Step(call, {})]).deviation(0, Operand.of(output))


def test_a_tie_may_be_broken_either_way_but_an_order_must_be_right():
    sorting = replace(call("ARGSORT", [np.array([2.0, 5.0, 2.0])], (1, 1, 1, 3), {0: 1}), type="i32")
    orders = ([1, 0, 2], [1, 2, 0], [0, 1, 2], [1, 0, 7])
    assert [deviation(sorting, order).excess > 1 for order in orders] == [False, False, True, True]


def test_a_sort_is_not_blamed_for_a_nan_that_it_was_given():
    values = np.array([[2.0, np.nan, 5.0], [1.0, 3.0, 2.0]])
    sorting = replace(call("ARGSORT", [values], (1, 1, 2, 3), {0: 1}), type="i32")
    assert [deviation(sorting, [[0, 1, 2], row]).excess > 1 for row in ([1, 2, 0], [0, 1, 2])] == [
        False,
        True,
    ]


@pytest.mark.parametrize(("width", "first"), [(541, 528), (14336, 8192)])
def test_all_the_wrong_columns_are_named(width, first):
    x = np.random.default_rng(0).uniform(0.1, 2, (2, width))
    output = x * np.where(np.arange(width) < first, 1, 1.5 + np.arange(width) % 3)
    found = deviation(call("ABS", [x], (1, 1, 2, width)), np.abs(output))
    assert (found.symptom, found.columns) == ("column", (first, width - 1))


@pytest.mark.parametrize(
    ("place", "factor", "symptom"),
    [
        (np.s_[:], 1, None),
        (np.s_[:], 1.002, "gain"),
        (np.s_[40], 0.9, "row"),
        (np.s_[:, -3:], 0.9, "column"),
        (np.s_[16:32, 32:48], 0.9, "tile"),
        (np.s_[5, 7], np.nan, "value"),
    ],
)
def test_rounded_activations_hide_neither_a_gain_nor_a_wrong_part(place, factor, symptom):
    weights, x = random.normal(size=(128, 256)), random.normal(size=(64, 256))
    steps = np.abs(x).reshape(64, -1, 32).max(-1).repeat(32, -1) / 127
    output = (np.round(x / steps) * steps) @ weights.T
    output[place] *= factor
    found = deviation(
        Call("MUL_MAT", (Operand.of(weights, "q8_0"), Operand.of(x)), bytes(64), (1, 1, 64, 128)), output
    )
    assert (found.symptom if found.excess > 1 else None) == symptom
    assert symptom or (found.rounding.method, round(found.rounding.size, 1)) == ("8-bit/32", 1)


@pytest.mark.parametrize(
    ("written", "sound"), [(-np.inf, True), (-65504, True), (np.nan, True), (np.inf, False), (0, False)]
)
def test_a_value_too_large_for_its_type_must_still_overflow(written, sound):
    copy = replace(call("CPY", [np.array([1.0, -1e30])], (1, 1, 1, 2)), type="f16")
    assert (deviation(copy, np.array([1.0, written])).excess < 1) == sound


@pytest.mark.parametrize("type_name", ["q4_0", "q5_0"])
@pytest.mark.parametrize(("clamp", "wrong"), [(0.1, 0.75), (1, 0.88), (10, 0.96)])
def test_a_lopsided_type_may_shrink_clamped_values_but_no_further(type_name, clamp, wrong):
    values = random.normal(size=(256, 64)).clip(-clamp, clamp).astype(np.float32)
    kind = gguf.GGMLQuantizationType[type_name.upper()]
    written = gguf.dequantize(gguf.quantize(values, kind), kind)
    copy = replace(call("CPY", [values], (1, 1, 256, 64)), type=type_name)
    assert deviation(copy, written).excess < 1 < deviation(copy, written * wrong).excess


def test_a_large_matrix_is_sampled_at_its_edges_and_at_every_place_of_a_tile():
    weights = Operand("q4_0", (1, 1, 150_000, 4096), np.empty(0))
    rows = products.sampled_rows(Call("MUL_MAT", (weights,), b"", (1, 1, 64, 150_000)))
    assert rows.size < 400 and {0, 149_999} <= set(rows) and len(set(rows[16:-16] % 128)) == 128


def test_a_scan_that_is_fused_with_its_copy_may_write_its_state_to_the_cache_alone():
    inputs, state = random.normal(size=(5, 1, 2, 2, 4)) / 2, random.normal(size=(1, 2, 4, 4))
    scan = call("GATED_DELTA_NET", [*inputs, state], (1, 1, 6, 8), {0: 1})
    copy = Step(call("CPY", [None], (1, 1, 1, 32)), {0: View(0, 16, (1, 1, 1, 32), (32, 32, 32, 1))})
    exact = DEFINITIONS[scan.op].reference(scan)
    unwritten = np.where(np.arange(6)[:, None] < 2, exact, 0)
    fused = Chain([Step(scan, {}), copy])
    assert fused.deviation(0, Operand.of(unwritten)).excess < 1 < deviation(scan, unwritten).excess
    assert [fused.deviation(1, Operand.of(x[2:].ravel())).excess < 1 for x in (exact, unwritten)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(("rows", "used"), [(3, 3), (24, 1)])
def test_the_rounding_of_a_few_gates_is_no_gain_of_the_many_values_that_they_scale(rows, used):
    def excess(seed, gain):
        random = np.random.default_rng(seed)
        weights, x, heads = (random.normal(size=shape) for shape in ((rows, 256), (1, 256), (used, 128)))
        weights /= 16
        steps = np.abs(x).reshape(1, -1, 32).max(-1).repeat(32, -1) / 127
        gates = 1 / (1 + np.exp(-weights @ (np.round(x / steps) * steps).T))
        product = Call("MUL_MAT", (Operand.of(weights, "q8_0"), Operand.of(x)), bytes(64), (1, 1, 1, rows))
        chain = [
            Step(product, {}),
            Step(call("SIGMOID", [None], (1, 1, 1, rows)), {0: View(0, 0, (1, 1, 1, rows), (0, 0, 0, 1))}),
            Step(
                call("MUL", [heads, None], (1, 1, used, 128)), {1: View(1, 0, (1, 1, used, 1), (0, 0, 1, 1))}
            ),
        ]
        return Chain(chain).deviation(2, Operand.of(gain * gates[:used] * heads)).excess

    assert max(excess(seed, 1) for seed in range(200)) < 1 < min(excess(seed, 1.1) for seed in range(20))


@pytest.mark.parametrize("width", [32, 64, 256])
def test_the_rounding_of_a_sparse_rows_few_values_is_no_gain(width):
    def excess(seed, gain):
        x = np.maximum(np.random.default_rng(seed).normal(size=width) - 1.6, 0)
        from_table = np.float16(gelu(np.float16(x).astype(float))).astype(float)
        return deviation(call("GELU", [x], (1, 1, 1, width)), gain * from_table).excess

    assert max(excess(seed, 1) for seed in range(200)) < 1 < np.median([excess(s, 1.005) for s in range(20)])


def after_a_product(weights, type_name, x, op, parameters=(), rounds=NO_WAYS):
    shape = (1, 1, len(x), len(weights))
    product = Call(
        "MUL_MAT", (Operand.of(weights, type_name), Operand.of(x)), bytes(64), shape, rounds=rounds
    )
    whole = View(0, 0, shape, (0, 0, len(weights), 1))
    return Chain([Step(product, {}), Step(call(op, [None], shape, parameters), {0: whole})])


def test_rounding_that_carries_a_value_across_a_clamp_is_sound():
    weights, x = random.normal(size=(512, 64)) * 40, random.normal(size=(256, 64))
    steps = np.abs(x).max(-1, keepdims=True) / 127
    output = ((np.round(x / steps) * steps) @ weights.T).clip(-1, 1)
    chain = after_a_product(weights, "q8_0", x, "CLAMP", {0: -1.0, 1: 1.0})
    assert (
        chain.deviation(1, Operand.of(output)).excess
        < 1
        < chain.deviation(1, Operand.of(output * 1.01)).excess
    )


def test_a_square_doubles_the_gain_of_a_gpu_that_truncates():
    weights, x = (np.float32(random.normal(size=(rows, 256))) for rows in (512, 64))
    cut_weights, cut_x = ((each.view(np.int32) & -(1 << 13)).view(np.float32) for each in (weights, x))
    output = np.square(cut_x.astype(float) @ cut_weights.T)
    chain = after_a_product(weights.astype(float), "f32", x.astype(float), "SQR", rounds=Rounds.TF32)
    sound, faulty = (chain.deviation(1, Operand.of(output * gain)).excess for gain in (1, 0.998))
    assert sound < 1 < faulty


def test_an_indexer_whose_heads_cancel_may_still_round_its_queries():
    queries, keys = random.normal(size=(1, 1, 2, 128)), random.normal(size=(1, 1, 1, 128))
    queries *= np.sign(queries @ keys.mT)
    matches = (queries @ keys.mT).ravel()
    weights = np.array([1 / matches[0], -1.001 / matches[1]])
    sources = [keys, weights, np.zeros(1)]
    rounded = compute("LIGHTNING_INDEXER", [queries.astype(np.float16).astype(float), *sources], (1, 1, 1, 1))
    indexer = call("LIGHTNING_INDEXER", [queries, *sources], (1, 1, 1, 1))
    assert deviation(indexer, rounded).excess < 1 < deviation(indexer, rounded + 0.1).excess


def test_equal_activations_that_all_round_one_way_are_no_gain():
    weights, x = random.normal(size=(128, 64)), random.choice([-1.003, 1.003], (64, 64))
    output, chain = to_bfloat(x) @ weights.T, after_a_product(weights, "bf16", x, "NEG")
    assert (
        chain.deviation(1, Operand.of(-output)).excess
        < 1
        < chain.deviation(1, Operand.of(output * -1.01)).excess
    )


@pytest.mark.parametrize(("parameters", "sound"), [({0: 15}, True), ({}, False)])
def test_a_gpu_may_multiply_in_bfloat16_where_the_model_asks_for_it(parameters, sound):
    weights, x = random.normal(size=(2, 64, 32))
    product = replace(call("MUL_MAT", [weights, x], (1, 1, 64, 64), parameters), rounds=CUDA)
    weights, x = (values.astype(ml_dtypes.bfloat16).astype(float) for values in (weights, x))
    assert (deviation(product, (x @ weights.T).astype(ml_dtypes.bfloat16).astype(float)).excess < 1) == sound


def test_bfloat16_is_rounded_as_ml_dtypes_rounds_it():
    random = np.random.default_rng(0)
    ties = np.arange(512, 1024) / 2
    values = np.float32([*(random.normal(size=5000) * 10.0 ** random.integers(-20, 20, 5000)), *ties, 0])
    assert np.array_equal(to_bfloat(values), values.astype(ml_dtypes.bfloat16).astype(np.float32))
