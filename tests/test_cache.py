"""The cache stays within its limit, loses what was used least recently, and forgets killed runs."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import edit_suite

from pplreg.store import cache as store
from pplreg.store.files import cache_dir
from pplreg.store.seals import made_and_sealed

MEGABYTE = 10**6


def put(name, used=None):
    path = made_and_sealed(cache_dir("models") / name, lambda target: target.write_bytes(bytes(MEGABYTE)))
    for each in path.parent.glob(f"{name}*") if used else ():
        os.utime(each, (used, used))


def models(cache):
    return sorted(path.name for path in cache.glob("models/*") if not path.suffix)


def test_the_least_recently_used_goes_first(cli, cache):
    for used, name in enumerate("abc", 1):
        put(name, used)
    put("a")
    (wheel := cache_dir("wheels") / "engine.whl").write_bytes(bytes(MEGABYTE))
    shown = cli("cache")
    assert "holds 3 MB" in shown.out and "never pruned: wheels (1 MB)" in shown.out
    assert "deleted 0 items" in cli("cache", "--prune").out
    assert "deleted 1 item," in cli("cache", "--prune", "--limit", 0.0025).out and models(cache) == ["a", "c"]
    assert cli("cache", "--prune", "--limit", 0).code == 0
    assert not any(cache.glob("models/*")) and wheel.exists()


def test_what_a_living_run_uses_stays(cache):
    put("before", 1)
    put("used", 1)
    with store.in_use():
        put("used")
        store.prune(0)
        assert models(cache) == ["used"]


def test_a_run_ends_within_the_limit_and_clears_up_after_killed_ones(cli, suite, cache, monkeypatch):
    put("old", 1)
    left = [cache_dir("models") / "x.partial", cache_dir("scratch") / "x", cache_dir("runs") / "run-killed"]
    for path in left:
        path.touch()
        os.utime(path, (1, 1))
    assert cli("check", *suite, "-k", "whole").code == 0
    assert not any(path.exists() for path in left) and models(cache) == ["old"]
    (first,) = cache.glob("models/*.gguf")  # its float32 source is not kept
    monkeypatch.setenv("PPLREG_CACHE_LIMIT", "0")
    edit_suite('"F16"', '"Q8_0"')
    assert cli("refresh", *suite, "-k", "whole").code == 0 and not models(cache)
    assert not first.exists() and any(cache.glob("models/Q8_0-*.gguf"))


@pytest.mark.parametrize("text", ["-1", "lots", "nan"])
def test_a_limit_that_is_no_size_is_refused(cli, suite, cache, monkeypatch, text):
    put("kept", 1)
    assert cli("cache", "--prune", f"--limit={text}").code == 2
    monkeypatch.setenv("PPLREG_CACHE_LIMIT", text)
    done = cli("check", *suite)
    assert done.code == 2 and "PPLREG_CACHE_LIMIT" in done.err and models(cache) == ["kept"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_model_that_cannot_fit_in_memory_is_one_cases_error(cli, suite):
    edit_suite('id = "decode"', 'id = "huge"\nmodel = "generated://tiny?hidden=4000000"')
    done = subprocess.run(
        [sys.executable, "-m", "pplreg", "check", *suite, "--backend", "cpu"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30)),
    )
    assert done.returncode == 125 and "Traceback" not in done.stderr
    assert "1 identical" in done.stdout and "GB of memory" in done.stdout
    assert not any(Path(os.environ["PPLREG_CACHE"]).glob("*/*.partial"))
