"""llama.cpp's own flags, and the models that have no perplexity."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from pplreg.core.settings import Settings
from pplreg.inputs.zoo.generate import generate
from pplreg.inputs.zoo.recipe import recipe_of


def test_an_override_of_metadata_is_the_model_that_has_that_value(cli, tiny, small):
    def ppl(*flags):
        return cli("score", tiny, *small, *flags).case()["ppl"]

    overridden = ppl("--override-kv", "llama.rope.freq_base=float:50", "--no-mmap")
    assert overridden == ppl("--rope-freq-base", 50) != ppl() == ppl("--no-mmap")
    no_bos = ["--override-kv", "tokenizer.ggml.add_bos_token=bool:false"]
    assert ppl(*no_bos) == cli("score", "generated://tiny?adds_bos=false", *small).case()["ppl"] != ppl()
    assert ppl(*no_bos, "--override-kv", "llama.rope.freq_base=float:50") not in (overridden, ppl(*no_bos))


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--override-kv", "llama.rope.freq_bass=float:50"], 125, "did not use the override"),
        (["--override-kv", "llama.rope.freq_base=int:50"], 125, "freq_base"),
        (["--override-kv", "llama.rope.freq_base=50"], 2, "KEY=TYPE:VALUE"),
        (["-ts", "0,0"], 2, "a share for each GPU"),
        (["-hf", "a/b"], 2, "named twice"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(cli, tiny, small, flags, code, words):
    done = cli("score", tiny, *small, *flags)
    assert done.code == code and words in done.text


def test_the_experts_of_the_first_layers_stay_on_the_host():
    ((pattern, buffer),) = Settings(n_cpu_moe=2).overrides
    names = [f"blk.{layer}.ffn_{name}.weight" for layer in (1, 2, 11) for name in ("up_exps", "gate_inp")]
    assert buffer == "CPU" and [name for name in names if re.search(pattern, name)] == names[:1]


def test_special_tokens_are_read_only_when_asked(cli, tiny):
    Path("chat.txt").write_text("<s>ab</s>" * 64)
    chunks = [
        len(cli("score", tiny, "-f", "chat.txt", "-c", 64, "-t", 1, *flags).case()["chunks"])
        for flags in ([], ["--parse-special"])
    ]
    assert chunks == [9, 5]


def test_a_file_of_the_hub_is_chosen_by_its_type(tiny, quantized, small, tmp_path, monkeypatch):
    repo = tmp_path / "hub/models--owner--repo"
    (folder := repo / f"snapshots/{'a' * 40}").mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("a" * 40)
    shutil.copy(quantized("Q8_0"), folder / "model-q8_0.gguf")
    shutil.copy(tiny, folder / "model-Q4_K_M.gguf")
    (folder / "mmproj-Q8_0.gguf").write_text("no model")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def score(*model):
        command = [sys.executable, "-m", "pplreg", "score", *model, *small]
        return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()[-1]

    assert score("-hf", "owner/repo:Q8_0") == score(quantized("Q8_0")) != score("-hf", "owner/repo")
    assert "NOT MEASURED" in score("-hf", "owner/repo:Q5_0")


GAIN = recipe_of("tiny").ends["output_norm.weight"]


def generate_bert(path):
    norms = {
        f"{name}_norm.{part}": GAIN for name in ("attn_output", "layer_output") for part in ("weight", "bias")
    }
    base = recipe_of("tiny?kv_heads=4")
    layers = tuple(
        {name: value for name, value in layer.items() if "norm" not in name and "gate" not in name} | norms
        for layer in base.layers
    )
    ends = {"token_embd.weight": base.ends["token_embd.weight"], "position_embd.weight": "matrix(128, width)"}
    ends |= {"token_embd_norm.weight": GAIN, "token_embd_norm.bias": GAIN}
    keys = {
        "attention.layer_norm_epsilon": "1e-5",
        "/tokenizer.ggml.token_type_count": "1",
        "context_length": "128",
    }
    generate(replace(base, architecture="bert", keys=base.keys | keys, layers=layers, ends=ends), path)


def generate_t5(path):
    base = recipe_of("tiny?kv_heads=4")
    layer = {name.replace("attn_output", "attn_o"): value for name, value in base.layers[0].items()}
    cross = {f"cross_{name}": value for name, value in layer.items() if name.startswith("attn")}
    ends = {name: value for name, value in base.ends.items() if name != "output_norm.weight"}
    for part, tensors in {"enc": layer, "dec": layer | cross}.items():
        ends[f"{part}.output_norm.weight"] = GAIN
        ends |= {f"{part}.blk.0.{name}": value for name, value in tensors.items()}
    keys = base.keys | {"attention.relative_buckets_count": "8", "block_count": "1"}
    generate(replace(base, architecture="t5", keys=keys, layers=(), ends=ends), path)


def generate_pooling(path):
    base = recipe_of("qwen3")
    generate(replace(base, keys=base.keys | {"pooling_type": "3"}), path)


@pytest.mark.parametrize("make", [generate_bert, generate_t5, generate_pooling])
def test_a_model_that_is_no_causal_decoder_is_refused(cli, small, make):
    make(Path("model.gguf"))
    for command in ("score", "check"):
        done = cli(command, "model.gguf", *small)
        assert done.code == 125 and "Name a causal decoder" in " ".join(done.text.split())
