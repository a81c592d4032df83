"""Damaged caches, full disks, files of later releases, and names that a terminal or a CI log mistakes."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest
from conftest import edit_baselines, edit_result, edit_suite, snapshot

import pplreg
from pplreg.core.records import Tolerance
from pplreg.engine.child import log
from pplreg.store.baselines import BaselineStore
from pplreg.store.files import locked_folder
from pplreg.store.seals import made_and_sealed


@pytest.fixture
def full_disk(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=0)
    return lambda: monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def test_what_pplreg_made_it_makes_again(cli, suite, cache):
    assert cli("check", *suite, "-k", "whole").code == 0
    before = {path: path.read_bytes() for path in cache.glob("models/*.gguf")}
    for path, data in before.items():
        path.write_bytes(data[:-64] + bytes(64))
    for path in cache.glob("native/*.so"):
        path.write_bytes(path.read_bytes()[:1000])
    assert cli("check", *suite, "-k", "whole").verdicts == {"whole": "identical"}
    assert len(before) == 1 and {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("name", ["entry", "entry/lib/file"])
def test_only_damage_or_a_missing_seal_makes_an_entry_again(tmp_path, name):
    made = []

    def make(target):
        made.append(file := Path(str(tmp_path / name).replace(str(tmp_path / "entry"), str(target))))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("whole")

    for harm, count in (
        (lambda: None, 1),
        (lambda: os.utime(tmp_path / name, (0, 0)), 1),  # as when a CI cache is restored
        (lambda: (tmp_path / name).write_text("torn"), 2),
        ((tmp_path / name).unlink, 3),
        ((tmp_path / "entry.seal").unlink, 4),
    ):
        harm()
        made_and_sealed(tmp_path / "entry", make)
        assert (len(made), (tmp_path / name).read_text()) == (count, "whole")


def test_a_compiler_on_a_full_disk_does_not_blame_the_headers(cli, cache, full_disk, monkeypatch):
    monkeypatch.setenv("CC", "false")
    assert "--headers" in cli("doctor").out
    full_disk()
    told = cli("doctor").out
    assert f"the disk of {cache}/native is full" in told and "--headers" not in told


def test_a_log_on_a_full_disk_does_not_blame_the_headers(cli, tiny, small, faulty, full_disk):
    arguments = [tiny, *small, "-fa", "on", "--engine", faulty]
    assert str(log.mismatch("flash_attn", "on", "nothing")) in cli("score", *arguments, fault="mute").text
    full_disk()
    assert "is full. Free some space, or point TMPDIR" in cli("score", *arguments, fault="mute").text


def test_two_refreshes_take_turns_whatever_their_caches(cli, suite, cache):
    store = BaselineStore(Path("baselines").absolute())
    (platform,) = store.platforms()
    writer = threading.Thread(target=store.save, args=([store.load(platform, "sample", "whole")],))
    with locked_folder(store.root):
        writer.start()
        writer.join(0.3)
        assert writer.is_alive() and not cache.exists()
    writer.join()


def test_fields_of_a_later_release_are_passed_over(cli, suite):
    def extend(stored):
        for table in (stored, stored["floor"], stored["provenance"]["run"]):
            table["added_later"] = 1

    edit_baselines(extend)
    before = snapshot("baselines")
    assert cli("check", *suite, "--exact", "--calibrate", "--json", "saved.json").code == 0
    edit_result("saved.json", lambda saved: extend(saved["cases"][0]))
    assert cli("refresh", "--from", "saved.json").code == 0 and snapshot("baselines") == before


def test_refresh_says_what_it_overwrites_and_what_is_left_over(cli, suite):
    edit_suite('id = "decode"', 'id = "renamed"')
    (path,) = Path("baselines").rglob("whole.json")
    path.write_text("{")
    shutil.copy(path, path.with_name("smollm2-bf16.json"))  # a built-in suite shares the folder
    done = cli("refresh", *suite)
    assert done.code == 0 and "replaces a baseline that cannot be read" in done.out
    assert "that this suite lacks: decode. " in done.out and path.with_name("decode.json").exists()
    assert "suite lacks" not in cli("refresh", *suite, "-k", "whole").out


def test_a_small_result_is_read_in_little_memory():
    load, path = pplreg.load, Path(__file__).parent / "formats/1/check.json"
    tracemalloc.start()
    try:
        assert load(path).cases and tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("size", "code"), [("1e308", 0), ("5e-324", 1)])
def test_any_tolerance_gives_a_verdict_and_every_report(cli, suite, faulty, size, code):
    limits = ", ".join(f"{name} = {size}" for name in Tolerance.model_fields if code == 0 or name != "floor")
    edit_suite("[defaults]", f"[defaults]\ntolerance = {{ {limits} }}")
    reports = [word for kind in ("html", "markdown", "junit", "chunks-csv") for word in (f"--{kind}", kind)]
    assert cli("check", *suite, "--engine", faulty, *reports, fault="scale").code == code


def test_a_terminal_that_lacks_a_character_gets_its_escape(cli, suite):
    edit_suite('"whole"', json.dumps("\u8a66\u9a13"))
    command = [sys.executable, "-m", "pplreg", "refresh", *suite, "-k", "\u8a66", "--backend", "cpu"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert done.returncode == 0 and rb"\u8a66\u9a13" in done.stdout


@pytest.mark.parametrize("name", ["::error::x", "a ##[error]x", "##vso[task.complete]x"])
def test_no_id_reaches_a_ci_log_as_a_command(cli, suite, name):
    edit_suite('"whole"', json.dumps(name))
    for words in (["list", *suite], ["check", *suite, "-k", name], ["check", *suite, "-k", f"{name}?"]):
        lines = cli(*words).text.splitlines()
        assert any(name[2:].lstrip("#") in line for line in lines)
        assert not any(line.lstrip().startswith("::") or "##" in line for line in lines)
    assert "\n::error title=" in cli("check", *suite, "-k", name, "--annotations").out


def test_the_next_command_parses_whatever_the_id(cli, suite):
    edit_suite('"whole"', '"-x"')
    _, *words = shlex.split(cli("check", *suite, "-k=-x").case()["next_command"])
    assert cli(*words).case()["update"] == "new"
