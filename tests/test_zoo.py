"""The generated models: their bytes, their parameters, and whether all their weights matter."""

import itertools
import re
import shutil
import struct
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest

import pplreg
from pplreg.inputs.identity import model_facts
from pplreg.inputs.suite import load_suite, make_case, single_case
from pplreg.inputs.zoo.generate import generate
from pplreg.inputs.zoo.recipe import recipe_of, row_names
from pplreg.inputs.zoo.weights import LANES, Weights
from pplreg.judge.compare import scatter_between
from pplreg.runner.options import Options
from pplreg.runner.runner import Runner

ROWS = [name for name in row_names() if name not in ("tiny", "head128", "vocab150k")]
QUICK = {"corpus": "sample", "ctx_size": 64, "batch_size": 64, "chunks": 1, "threads": 1, "backend": "cpu"}
# The engine demands these, but reads the first only in later layers, and the second only in short contexts.
UNREAD = re.compile(r"blk\.0\.time_mix_v\d|rope_factors_short")
# Long enough for DeepSeek-V4 to compress 128 tokens, and for an indexer to have a choice.
CONTEXT = {"deepseek4": 136}


@pytest.fixture(scope="module")
def runner():
    with Runner(Options.of(backend="cpu")) as opened:
        yield opened


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.slow_variants
def test_every_tensor_reaches_the_logits(runner, row, tmp_path):
    generate(recipe_of(row), path := tmp_path / "model.gguf")
    size = CONTEXT.get(row, 48)
    settings = {"ctx_size": size, "batch_size": size, "score_from": size - 8, "chunks": 1, "threads": 1}
    (case,) = single_case(str(path), corpus="sample", flash_attn="on", **settings).cases
    request = runner.prepare(case.model_copy(update={"id": row})).request()
    random, blind = np.random.default_rng(0), []
    with closing(runner.engines.tested.worker(on_cpu=True)) as worker:
        before = worker.run(request).trace
        for tensor in gguf.GGUFReader(path, "r+").tensors:  # the engine has mapped the same pages
            data, kept = tensor.data, tensor.data.copy()
            if data.dtype.kind == "f" and data.size > 3:
                data *= random.uniform(0.25, 2, data.shape[-1:] if data.shape[-1] > 1 else data.shape)
                data[:] = data[::-1] if "probs_b" in tensor.name else data
            else:
                data[:] = np.roll(data, 1) if data.dtype.kind == "i" else data * 1.5
            after = worker.score(request.tokens.ids, request.batches, likely=True)[0]
            data[:] = kept
            if not scatter_between(before, after) > 0.003 and not UNREAD.match(tensor.name):
                blind.append(tensor.name)  # three times the floor of a model in half precision
    path.unlink()
    assert not blind


def test_the_bytes_are_those_that_the_baselines_were_recorded_with(tmp_path):
    released = {
        "tiny": "43571e1481602fcdd9b57ea9b5df7670",
        "moe": "faeef205de4c095f17cbb24d294ebc06",
        "recurrent": "2efeb216e48ec8c8cb5fa4a4512da3d5",
    }
    for name, weights in released.items():
        generate(recipe_of(name), tmp_path / name)
        assert model_facts(tmp_path / name).weights == weights


def test_the_cache_is_keyed_by_the_recipe(runner):
    names = ("qwen3", "qwen3?width=256", "qwen3?width=320", "qwen3?seed=1")
    first, same, wider, other = (runner.models.get(f"generated://{name}", None) for name in names)
    assert first.facts == same.facts and wider.facts.width == 320
    assert len({first.facts.weights, wider.facts.weights, other.facts.weights}) == 3


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("qwen33", "did you mean 'qwen3'"),
        ("qwen3?widht=3", "did you mean 'width'"),
        ("qwen3?experts=8", "no parameter 'experts'"),
        ("qwen3?width=wide", "must be a value like 256"),
        ("qwen3?width=0", "must be over 0"),
        ("qwen3?width=__import__('os')", "must be a value like"),
        ("gemma2?softcap=nan", "must be over 0"),
        ("qwen3?heads=5&kv_heads=2", "heads is 5, kv_heads is 2"),
        ("deepseek3?gating=max", "gating is max"),
        ("deepseek3?used=300", "used is 300"),
    ],
)
def test_a_wrong_parameter_is_named(cli, address, words):
    done = cli("score", f"generated://{address}")
    assert done.code == 2 and words in done.err


@pytest.mark.parametrize(("experts", "used", "groups", "groups_used"), [(256, 8, 8, 3), (32, 6, 4, 2)])
def test_a_route_follows_no_scale_but_needs_its_bias_and_its_groups(experts, used, groups, groups_used):
    weights = Weights(0, reserves_lanes=True)
    logits, bias = (
        4 * weights.router(experts, 64, used, groups, groups_used, True)[:, :LANES].T,
        weights.bans(experts),
    )

    def chosen(scale, bias, grouped=True):
        scores = (1 / (1 + np.exp(-scale * logits)) + bias).reshape(LANES, groups, -1)
        ranks = (-np.sort(scores)[..., -2:].sum(axis=-1)).argsort().argsort()
        scores = np.where(grouped and (ranks >= groups_used)[..., None], -np.inf, scores)
        return np.sort(scores.reshape(LANES, -1).argsort()[:, -used:])

    assert all((chosen(scale, bias) == chosen(1, bias)).all() for scale in (0.1, 0.5, 3))
    for wrong in (chosen(1, 0), chosen(1, bias, grouped=False)):
        assert (wrong != chosen(1, bias)).any(axis=1).all()


@pytest.mark.parametrize("row", ["deepseek3", "gpt-oss", "llama4"])
def test_a_mixture_is_as_quiet_as_a_dense_model(row):
    (case,) = pplreg.check(
        model=f"generated://{row}", quantize="F16", calibrate=True, parity=[], **QUICK
    ).cases
    assert case.floor.token_peak < 0.01 and not case.floor.heavy_tails


@pytest.mark.parametrize(
    ("name", "kind"), [("IQ2_XXS", "iq2_xxs"), ("NVFP4", "nvfp4"), ("F8_E4M3", "f8_e4m3")]
)
def test_types_that_llama_quantize_does_not_simply_make(name, kind):
    (case,) = pplreg.score("generated://llama?layers=1&width=256&hidden=256", quantize=name, **QUICK).cases
    assert case.verdict is None and case.provenance.tensor_types[kind] >= 8


def test_leading_dense_layers_are_not_repeated():
    (case,) = pplreg.score("generated://glm4-moe?layers=3", **QUICK).cases
    assert case.verdict is None and recipe_of("glm4-moe?layers=3").kinds == "DMM"


def test_an_importance_matrix_is_read_in_both_formats(cli, small):
    name, sums = "blk.0.ffn_up.weight", np.arange(1, 257, dtype=np.float32) ** 2
    writer = gguf.GGUFWriter("new.gguf", "imatrix")
    writer.add_tensor(f"{name}.in_sum2", 4 * sums[None])
    writer.add_tensor(f"{name}.counts", np.full((1, 1), 4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    Path("old.dat").write_bytes(
        struct.pack(f"<II{len(name)}sII", 1, len(name), name.encode(), 2, 256) + (2 * sums).tobytes()
    )

    def score(*flags):
        return cli("score", "generated://tiny", "--quantize", "Q4_K_M", *small, *flags)

    plain, new, old = (
        score(*flags).case()["identity"]["weights"]
        for flags in ([], ["--imatrix", "new.gguf"], ["--imatrix", "old.dat"])
    )
    assert new == old != plain
    Path("wrong.dat").write_text("not a matrix")
    assert "is not an importance matrix" in score("--imatrix", "wrong.dat").out
    assert "does not exist" in score("--imatrix", "absent.dat").out


def test_an_adapter_changes_the_logits_and_the_identity(cli, small, runner):
    adapter = runner.models.get("generated://tiny", None, lora="generated").adapter
    shutil.copy(adapter.path, "mine.gguf")
    plain, made, named = (
        cli("score", "generated://tiny", *small, *flags).case()
        for flags in ([], ["--lora", "generated"], ["--lora", "mine.gguf"])
    )
    assert (
        plain["ppl"] != made["ppl"] == named["ppl"]
        and plain["identity"] != made["identity"] == named["identity"]
    )
    assert "cannot load the adapter" in cli("score", "generated://qwen3", *small, "--lora", "mine.gguf").out


@pytest.mark.parametrize(
    "flags",
    [
        ["--rope-freq-base", 500],
        ["--rope-scale", 2],
        ["--rope-scaling", "yarn", "--rope-scale", 2],
    ],
)
def test_rope_flags_take_effect(cli, small, flags):
    without, with_them = (
        cli("score", "generated://tiny", *small, *each).case()["ppl"] for each in (flags[2:], flags)
    )
    assert abs(with_them / without - 1) > 1e-3


def test_list_shows_every_case_with_its_purpose_and_needs_no_engine(cli, monkeypatch):
    monkeypatch.setenv("PPLREG_ENGINE", "/nowhere")
    cases = load_suite("full").cases
    lines = cli("list", "--suite", "full").out.splitlines()
    assert all(
        line.startswith(f"{case.id} ") and case.purpose in line
        for line, case in zip(lines, cases, strict=True)
    )
    assert cli("list", "-k", "smollm2-f16-ragged").out.count("\n") == 1
    assert cli("list", "-k", "nothing").code == 2


def test_the_default_suite_holds_every_pair_of_settings():
    def labels(case):
        settings, recipe = case.settings, recipe_of(case.model.removeprefix("generated://"))
        return (
            recipe.architecture,
            (settings.gpu_layers, settings.override_tensor),
            settings.kv_offload,
            case.quantize,
            settings.cache_type_k,
            settings.flash_attn,
            (settings.step, settings.ubatch_size),
            (settings.sequences, settings.kv_unified),
        )

    rows = [labels(case) for case in load_suite("default").cases if case.family == "pairs"]
    axes = list(zip(*rows, strict=True))
    assert [len(set(axis)) for axis in axes] == [6, 4, 2, 3, 2, 2, 4, 3]
    for one, other in itertools.combinations(axes, 2):
        assert len(set(zip(one, other, strict=True))) == len(set(one)) * len(set(other))


def test_a_generated_model_can_have_the_usual_mix_of_types(runner):
    kinds = [
        set(runner.models.get(f"generated://llama?usual_mix={mix}", "Q4_K_M").facts.tensor_types)
        for mix in ("false", "true")
    ]
    assert kinds == [{"f32", "q4_k"}, {"f32", "q4_k", "q6_k"}]


def test_the_fixed_text_fills_any_context(runner):
    case = make_case(
        {"id": "long", "model": "generated://tiny", "corpus": "fixed", "ctx_size": 66000}, "test"
    )
    assert runner.prepare(case).tokens.ids.shape == (4, 66000)
