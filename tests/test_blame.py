"""Exit 1 says that the kernels are wrong. Nothing else may give it, and nothing may take it away."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from conftest import edit_suite

from pplreg.engine.worker import Worker
from pplreg.inputs.zoo.generate import generate
from pplreg.inputs.zoo.recipe import recipe_of


def rewrite(source, target, architecture, values=None, more_tensors=None):
    """A copy of a generated Llama. `values` replace all its tokenizer's keys."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, architecture)
    for name, field in reader.fields.items():
        if name.startswith("llama.") or (name.startswith("tokenizer.") and not values):
            kinds = field.types if len(field.types) > 1 else [*field.types, None]
            writer.add_key_value(name.replace("llama.", f"{architecture}."), field.contents(), *kinds)
    for name, value in (values or {}).items():
        (writer.add_string if isinstance(value, str) else writer.add_uint32)(name, value)
    for name, data in (
        {tensor.name: tensor.data for tensor in reader.tensors} | (more_tensors or {})
    ).items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_python_exception_in_the_child_is_an_error(cli, suite, monkeypatch):
    # The child then scores with no context.
    monkeypatch.setattr(Worker, "run", lambda own, asked, _: own.score(asked.tokens.ids, asked.batches))
    done = cli("check", *suite)
    assert (done.code, set(done.verdicts.values())) == (125, {"error"}) and "IndexError" in done.out


@pytest.mark.parametrize("command", ["check", "score", "variance"])
def test_a_model_with_no_tokenizer_is_an_error(cli, tiny, small, command):
    rewrite(tiny, "mute.gguf", "llama", {"tokenizer.ggml.model": "no_vocab", "llama.vocab_size": 512})
    done = cli(command, "mute.gguf", *small)
    assert (done.code, done.case()["verdict"]) == (125, "error") and "has no tokenizer" in done.out


@pytest.mark.parametrize(
    ("fault", "words"), [("tokenizer-dies", "SIGABRT"), ("tokenizer-stalls", "no progress")]
)
def test_a_death_while_tokenizing_is_an_error(cli, suite, faulty, fault, words):
    done = cli("check", *suite, "-k", "whole", "--engine", faulty, "--timeout", 2, fault=fault)
    assert (done.code, done.verdicts) == (125, {"whole": "error"})
    assert words in done.out and "while tokenizing" in done.out


def test_a_twin_that_the_model_cannot_run_is_left_out(cli, small):
    generate(recipe_of("moe"), Path("moe.gguf"))
    names = (f"blk.{layer}.{part}_output_norm.weight" for layer in (0, 1) for part in ("attn", "layer"))
    rewrite("moe.gguf", "grok.gguf", "grok", more_tensors=dict.fromkeys(names, np.ones(256, np.float32)))
    assert cli("refresh", "grok.gguf", *small).code == 0
    done = cli("check", "grok.gguf", *small, "--strict")
    assert (done.code, done.case()["verdict"]) == (0, "identical")
    assert "flash-attn" not in [twin["twin"] for twin in done.case()["parity"]]
    assert "its twin with flash attention on is left out" in done.out
    assert cli("check", "grok.gguf", *small, "-fa", "on").case()["verdict"] == "error"


@pytest.fixture
def blocked_cache(monkeypatch, tmp_path, recorded):
    """A cache in which files stand where folders are needed. Root could write to a read-only one."""
    shutil.copytree(
        os.environ["PPLREG_CACHE"], tmp_path / "cache", ignore=shutil.ignore_patterns("builds", "refs")
    )
    for name in ("failures", "references", "odd-runs"):
        shutil.rmtree(tmp_path / "cache" / name, ignore_errors=True)
        (tmp_path / "cache" / name).touch()
    monkeypatch.setenv("PPLREG_CACHE", str(tmp_path / "cache"))


def test_a_cache_that_cannot_be_written_changes_no_verdict(cli, suite, faulty, blocked_cache):
    options = [*suite, "-k", "whole", "--engine", faulty]
    assert cli("check", *options, fault="scale").code == 1
    assert cli("check", *options, "--against", "bundled", fault="scale").verdicts == {"whole": "regressed"}
    assert cli("check", *options, "--against", "bundled").code == 0
    hunt = cli("variance", *options, "--runs", 3, fault="race")
    assert hunt.code == 1 and "the odd runs were not kept" in hunt.out


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(("fault", "code"), [("scale", 1), (None, 125)])
def test_a_report_that_cannot_be_written_spares_the_others(cli, suite, faulty, fault, code):
    done = cli("check", *suite, "--engine", faulty, "--json", "/dev/full", "--junit", "r.xml", fault=fault)
    assert done.code == code and "cannot write /dev/full" in done.err and Path("r.xml").exists()


def run_with(redirection, *arguments, fault=""):
    """`{gone}` is a pipe that nobody reads."""
    reader, writer = os.pipe()
    os.close(reader)
    script = f'exec "$@" {redirection.format(gone=writer)}'
    command = ["bash", "-c", script, "bash", sys.executable, "-m", "pplreg", *map(str, arguments)]
    done = subprocess.run(command, pass_fds=[writer], capture_output=True, env=os.environ | {"FAULT": fault})
    os.close(writer)
    assert b"Traceback" not in done.stderr
    return done.returncode


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", "2>&{gone}", "<&- >&- 2>&-"])
@pytest.mark.slow_variants
def test_a_closed_or_full_stderr_changes_no_exit_code(cli, suite, redirection):
    assert run_with(redirection, "check", *suite, "-k", "whole", "--backend", "cpu") == 0
    assert run_with(redirection, "check", *suite, "-k", "nothing") == 2
    assert run_with(redirection, "report", "missing.json") == 125


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(("redirection", "code"), [(">/dev/full", 125), (">&{gone}", 141)])
def test_a_full_stdout_neither_makes_nor_hides_a_failure(cli, suite, faulty, redirection, code):
    options = ["check", *suite, "-k", "whole", "--engine", faulty, "--backend", "cpu"]
    assert (run_with(redirection, *options), run_with(redirection, *options, fault="scale")) == (code, 1)


def test_a_crash_of_a_twin_is_still_the_kernels(cli, suite, faulty, no_search):
    edit_suite('parity = ["whole-chunk"]', 'parity = ["flash-attn"]')
    done = cli("check", *suite, "-k", "whole", "--engine", faulty, fault="softmax-abort")
    assert (done.code, done.verdicts) == (1, {"whole": "crashed"}) and "in the case's twin" in done.out
