import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import pplreg
from pplreg.inputs import corpus, identity, models
from pplreg.inputs.convert_vocabulary import add_vocabulary
from pplreg.inputs.gguf_header import read_header
from pplreg.inputs.hub import HubAddress
from pplreg.inputs.zoo.generate import generate
from pplreg.inputs.zoo.recipe import recipe_of
from pplreg.store.files import cache_dir, shipped

DATASET_CARD = """---
configs:
- config_name: wikitext-2-raw-v1
  data_files:
  - split: test
    path: wikitext-2-raw-v1/test-*
  - split: train
    path: wikitext-2-raw-v1/train-*
---
"""


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[: len(data) // 2], "is truncated"),
        (lambda data: data[:300], "truncated or corrupt"),
        (lambda data: b"", "is empty"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda data: data[:8] + b"\xff" * 16 + data[24:], "truncated or corrupt"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (lambda data: data.replace(b"llama", b"llamb"), "unknown model architecture"),
    ],
)
def test_a_bad_model_gets_one_clear_message(cli, tiny, small, damage, words):
    Path("bad.gguf").write_bytes(damage(tiny.read_bytes()))
    done = cli("score", "bad.gguf", *small)
    assert done.code == 125 and done.text.count(words) == 1


def test_identity_follows_what_affects_results(tiny, tmp_path):
    def weights_after(change):
        path = Path(shutil.copy(tiny, tmp_path / "copy.gguf"))
        change(gguf.GGUFReader(path, "r+"))
        return identity.model_facts(path).weights

    def set_field(name, value):
        return lambda reader: reader.fields[name].parts[-1].fill(value)

    original = identity.model_facts(tiny).weights
    assert weights_after(set_field("general.file_type", 1)) == original
    assert weights_after(set_field("llama.attention.layer_norm_rms_epsilon", 1e-3)) != original
    assert weights_after(lambda reader: reader.tensors[-1].data[-1].fill(0)) != original


def test_a_model_is_read_once(tmp_path, monkeypatch):
    generate(recipe_of("tiny?seed=5"), path := tmp_path / "model.gguf")
    first = identity.model_facts(path)
    monkeypatch.setattr(identity, "read_header", pytest.fail)
    assert identity.model_facts(path) == first


def test_two_runs_at_once_share_a_new_cache(tmp_path, monkeypatch, tiny, small):
    monkeypatch.setenv("PPLREG_CACHE", str(tmp_path))
    command = [sys.executable, "-m", "pplreg", "score", tiny, "--quantize", "q4_0", *small]
    runs = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(2)
    ]
    (first, first_log), (second, second_log) = (run.communicate() for run in runs)
    assert first == second and "Final estimate" in first
    assert (first_log + second_log).count("making tiny in Q4_0") == 1


def test_too_short_a_corpus(cli, tiny):
    Path("short.txt").write_text("Too short.")
    done = cli("score", tiny, "-f", "short.txt")
    assert done.code == 125 and "the corpus is too short" in done.text
    done = cli("check", tiny, "-f", "short.txt", "-c", 8, "-b", 8, "--chunks", 9)
    assert done.code == 125 and "1 of 9 chunks" in done.text


def test_a_corpus_as_people_save_it(cli, tiny):
    text = "Caf\u00e9 au lait,\nand a second line.\n" * 8
    Path("clean.txt").write_bytes(text.encode())
    Path("r\u00e9sum\u00e9 final.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("latin.txt").write_bytes(text.encode("latin-1"))
    clean, messy, latin = (
        cli("score", tiny, "-f", name, "-c", 32, "-b", 32, "-t", 1)
        for name in ("clean.txt", "r\u00e9sum\u00e9 final.txt", "latin.txt")
    )
    assert clean.case()["chunks"] and messy.case()["chunks"] == clean.case()["chunks"]
    assert latin.code == 125 and "Save it as UTF-8" in latin.text


def lay_out_like_the_hub(text, tmp_path, monkeypatch):
    folder = tmp_path / "wikitext"
    (folder / "wikitext-2-raw-v1").mkdir(parents=True)
    (folder / "README.md").write_text(DATASET_CARD)
    rows = ["" if line == " " else f"{line}\n" for line in text.split("\n")[:-1]]
    pd.DataFrame({"text": rows}).to_parquet(folder / "wikitext-2-raw-v1/test-00000-of-00001.parquet")
    (folder / "wikitext-2-raw-v1/train-00000-of-00001.parquet").write_text("it must not be read")
    monkeypatch.setattr(corpus, "_HUB_DATASET", str(folder))
    monkeypatch.delenv("PPLREG_WIKITEXT", raising=False)
    for name in ("PPLREG_CACHE", "HF_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    return rows


def test_the_hubs_rows_are_rebuilt_and_checked_by_hash(tmp_path, monkeypatch):
    text = " \n = A title = \n \n A paragraph . \n \n"
    lay_out_like_the_hub(text, tmp_path, monkeypatch)
    with pytest.raises(pplreg.PplregError, match="SHA-256"):
        corpus.load_corpus("wikitext-2")
    monkeypatch.setattr(corpus, "WIKITEXT_SHA256", hashlib.sha256(text.encode()).hexdigest())
    assert corpus.load_corpus("wikitext-2").text == text[:-1]
    (tmp_path / "PPLREG_CACHE/corpora/wiki.test.raw").write_text("torn")
    assert corpus.load_corpus("wikitext-2").text == text[:-1]


@pytest.mark.parametrize(("importing", "fetching", "words"), [(3, 0, "SHA-256"), (0, 60, "did not arrive")])
def test_only_the_fetching_counts_against_the_time_allowed(cache, monkeypatch, importing, fetching, words):
    cache.mkdir()
    (cache / "datasets.py").write_text(
        f"import time\ntime.sleep({importing})\n"
        f"def load_dataset(*_, **__): return time.sleep({fetching}) or dict(text=['a'])\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(cache))
    monkeypatch.delenv("PPLREG_WIKITEXT", raising=False)
    with pytest.raises(pplreg.PplregError, match=words):
        corpus.load_corpus("wikitext-2", patience=2)


def test_the_real_wikitext_comes_back_from_the_hubs_layout(wikitext, tmp_path, monkeypatch):
    text = wikitext.read_text(encoding="utf-8")
    assert len(lay_out_like_the_hub(text, tmp_path, monkeypatch)) == 4358
    assert corpus.load_corpus("wikitext-2").text == text[:-1]


def test_the_offline_corpus_stands_in_unless_strict(cli, suite, tmp_path, monkeypatch):
    text = Path("suite.toml").read_text()
    Path("suite.toml").write_text(text.replace('corpus = "sample"', 'offline_corpus = "sample"'))
    monkeypatch.delenv("PPLREG_WIKITEXT", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    done = cli("check", *suite)
    assert set(done.verdicts.values()) == {"identical"} and "uses the offline corpus" in done.out
    assert cli("check", *suite, "--strict").code == 125
    monkeypatch.setenv("PPLREG_WIKITEXT", str(shipped("data") / "sample.txt"))
    wrong = cli("check", *suite)
    assert wrong.code == 125 and "is not WikiText-2" in wrong.out


def rotated(heads):
    """RoPE as transformers does it, on [position, head, value]."""
    half = heads.shape[-1] // 2
    angles = np.arange(len(heads))[:, None, None] * 10000.0 ** (-np.arange(half) / half)
    low, high = heads[..., :half], heads[..., half:]
    return np.concatenate(
        [low * np.cos(angles) - high * np.sin(angles), high * np.cos(angles) + low * np.sin(angles)], -1
    )


def llama_nll(weights, tokens):
    def layer(name):
        return weights[f"model.layers.0.{name}.weight"].T

    def norm(x, scale):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5) * scale

    x, count = weights["model.embed_tokens.weight"][tokens], len(tokens)
    q, k, v = (
        (norm(x, layer("input_layernorm")) @ layer(f"self_attn.{n}_proj")).reshape(count, -1, 32)
        for n in "qkv"
    )
    scores = np.einsum("ihd,jd->hij", rotated(q), rotated(k)[:, 0]) / np.sqrt(32)
    attention = np.tril(np.exp(scores))
    x = x + np.einsum("hij,jd->ihd", attention / attention.sum(-1, keepdims=True), v[:, 0]).reshape(
        count, -1
    ) @ layer("self_attn.o_proj")
    gate, up = (norm(x, layer("post_attention_layernorm")) @ layer(f"mlp.{n}_proj") for n in ("gate", "up"))
    x = x + (gate / (1 + np.exp(-gate)) * up) @ layer("mlp.down_proj")
    logits = norm(x, weights["model.norm.weight"]) @ weights["model.embed_tokens.weight"].T
    return (np.log(np.exp(logits).sum(-1))[:-1] - logits[np.arange(count - 1), tokens[1:]])[count // 2 :]


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_a_converted_llama_matches_a_plain_forward_pass(tmp_path, sentencepiece):
    random, prefix = np.random.default_rng(0), "model.layers.0"
    shapes = {f"{prefix}.self_attn.{n}_proj": (32 if n in "kv" else 64, 64) for n in "qkvo"}
    shapes |= {f"{prefix}.mlp.{n}_proj": (64, 64) for n in ("gate", "up", "down")}
    shapes |= {f"{prefix}.{n}_layernorm": (64,) for n in ("input", "post_attention")}
    shapes |= {"model.norm": (64,), "model.embed_tokens": (32, 64)}
    stored = {
        f"{name}.weight": (random.normal(size=shape) / 5 + (len(shape) == 1)).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(stored, tmp_path / "model.safetensors")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 32, "max_position_embeddings": 64}
    (tmp_path / "config.json").write_text(
        json.dumps(config | sizes | {"rms_norm_eps": 1e-5, "bos_token_id": 0, "eos_token_id": 0})
    )
    pieces = ["<s>", *"abcdefghijklmnopqrstuvwxyz", "ab", "\u2581", "<0x0A>"]
    tokenizer = {
        "pre_tokenizer": {"type": "Metaspace" if sentencepiece else "ByteLevel"},
        "model": {
            "vocab": {p: i for i, p in enumerate(pieces)},
            "merges": ["a b"],
            "byte_fallback": sentencepiece,
        },
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    spelled = ["\u2581"] * sentencepiece + [*"thequickbrownfox", "ab", *"jumpsoverthelazydog"]
    (tmp_path / "text.txt").write_text("".join(spelled).lstrip("\u2581"))
    expected = llama_nll(
        {k: v.astype(np.float64) for k, v in stored.items()}, [pieces.index(p) for p in spelled[:32]]
    )
    settings = {"ctx_size": 32, "batch_size": 32, "threads": 1, "backend": "cpu"}
    before = set(cache_dir("models").glob(converted := f"{tmp_path.name}-*.gguf"))
    for quantize in ("F16", "BF16", None):
        (case,) = pplreg.score(tmp_path, tmp_path / "text.txt", quantize=quantize, **settings).cases
        np.testing.assert_allclose(case.trace.nll[0], expected, atol=0.1 if quantize == "BF16" else 0.02)
        assert len(set(cache_dir("models").glob(converted)) - before) == (quantize is None)


def test_an_unknown_architecture_names_the_way_out(cli, small):
    Path("model").mkdir()
    safetensors.numpy.save_file({"x": np.zeros(1, np.float32)}, "model/model.safetensors")
    Path("model/config.json").write_text('{"model_type": "bert"}')
    done = cli("score", "model", *small)
    assert done.code == 125 and "convert_hf_to_gguf.py" in done.text


def test_a_gguf_on_the_hub_is_found_in_its_cache(tiny, small, tmp_path, monkeypatch):
    revision = "a" * 40
    folder = tmp_path / f"hub/models--owner--repo/snapshots/{revision}/small"
    folder.mkdir(parents=True)
    shutil.copy(tiny, folder / "tiny.gguf")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    found, missing = (
        subprocess.run(
            [sys.executable, "-m", "pplreg", "score", f"hf://owner/repo@{revision}/small/{name}", *small],
            capture_output=True,
            text=True,
        )
        for name in ("tiny.gguf", "other.gguf")
    )
    assert found.returncode == 0 and "Final estimate" in found.stdout
    assert missing.returncode == 125 and "cannot fetch owner/repo" in missing.stdout


@pytest.mark.parametrize(
    ("tail", "revision", "file", "name"),
    [
        ("@refs/pr/1/m.gguf", "refs/pr/1", "m.gguf", "m"),
        ("@refs/pr/12", "refs/pr/12", None, "repo"),
        ("@refs/convert/gguf/q4/m.gguf", "refs/convert/gguf", "q4/m.gguf", "m"),
        ("@team%2Ftrial/m.gguf", "team/trial", "m.gguf", "m"),
        ("@refs/pr/1st.gguf", "refs", "pr/1st.gguf", "1st"),
    ],
)
def test_a_revision_may_hold_slashes(tail, revision, file, name):
    assert HubAddress.parse(f"hf://owner/repo{tail}") == HubAddress("owner/repo", revision, file)
    assert models.short_name(f"hf://owner/repo{tail}") == name


def header_of(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return read_header(writer.path)


def test_a_header_may_hold_a_whole_tokenizer_as_one_string(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "long.gguf", "llama")
    writer.add_string("tokenizer.huggingface.json", "x" * (17 << 20))
    assert len(header_of(writer).values["tokenizer.huggingface.json"]) == 17 << 20


@pytest.mark.parametrize(
    ("steps", "stated", "adds"),
    [
        ({"normalizer": {"normalizers": [{"type": "Prepend"}, {"type": "Replace"}]}}, None, True),
        ({"normalizer": {"type": "Replace"}}, None, False),
        ({"pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "first"}}, None, True),
        ({"pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "never"}}, None, False),
        ({"pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "first"}}, False, False),
    ],
)
def test_the_converter_keeps_whether_a_space_is_put_first(tmp_path, steps, stated, adds):
    model = {"vocab": {"a": 0}, "merges": [], "byte_fallback": True}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model, **steps}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"add_prefix_space": stated}))
    add_vocabulary(writer := gguf.GGUFWriter(tmp_path / "v.gguf", "llama"), tmp_path, {"vocab_size": 1})
    assert header_of(writer).values.get("tokenizer.ggml.add_space_prefix", True) == adds
