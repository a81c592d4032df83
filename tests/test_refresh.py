import errno
import json
import os
from pathlib import Path

import pytest
from conftest import edit_suite, snapshot

from pplreg.store.baselines import BaselineStore


def test_refreshing_unchanged_code_changes_no_file(cli, suite):
    before = {path: path.stat().st_mtime_ns for path in Path("baselines").rglob("*")}
    done = cli("refresh", *suite)
    assert done.code == 0 and "no baseline changed" in done.out
    assert {path: path.stat().st_mtime_ns for path in Path("baselines").rglob("*")} == before


def test_a_change_is_shown_and_replaces_the_old_files(cli, suite, faulty):
    before = snapshot("baselines")
    assert cli("refresh", *suite, "--engine", faulty, "-k", "whole", fault="scale").code == 1
    edit_suite("threads = 1", "threads = 1\ntolerance.ops = 1e5")
    done = cli("refresh", *suite, "--engine", faulty, "-k", "whole", fault="scale")
    assert done.code == 0 and "changed (regressed)" in done.out
    assert f"{done.case()['baseline_ppl']:.4f}" in done.out
    assert len(snapshot("baselines")) == len(before) and str(faulty).encode() not in b"".join(
        snapshot("baselines").values()
    )
    assert cli("check", *suite, "--engine", faulty, "-k", "whole", fault="scale").verdicts == {
        "whole": "identical"
    }


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("race", "nondeterministic"),
        ("nan", "nonfinite"),
        ("crash", "crashed"),
        ("late-decode", "inconsistent"),
        ("noisy", "likely a fault"),
    ],
)
def test_an_unsound_run_is_refused(cli, suite, faulty, fault, words):
    before = snapshot("baselines")
    done = cli("refresh", *suite, "--engine", faulty, fault=fault)
    if fault == "noisy" and not done.json["platform"].startswith("cpu-x86_64"):
        pytest.skip("the usual floor of this platform is not known")
    assert done.code == 1 and words in done.out and "no baseline was written" in done.out
    assert snapshot("baselines") == before


@pytest.mark.parametrize("failing_write", range(4))
def test_a_full_disk_leaves_the_old_baselines(cli, suite, faulty, monkeypatch, failing_write):
    cli("check", *suite, "--engine", faulty, "--calibrate", "--json", "new.json", fault="rounding")
    before, writes = snapshot("baselines"), iter(range(99))

    def fsync(_):
        if next(writes) == failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    done = cli("refresh", "--from", "new.json")
    assert done.code == 125 and "No space left" in done.text
    assert snapshot("baselines") == before


def test_a_run_whose_baselines_cannot_be_written_keeps_its_result(cli, suite):
    Path("taken").write_text("a file, where the folder should be")
    done = cli("refresh", *suite, "--baselines", "taken/baselines", "--json", "run.json")
    assert done.code == 125 and "no baseline was written" in done.out
    assert cli("report", "run.json").code == 125
    assert cli("refresh", "--from", "run.json", "--baselines", "new").code == 0
    assert snapshot("new") == snapshot("baselines")


def test_a_kill_between_any_two_renames_leaves_whole_baselines(cli, suite, faulty, monkeypatch):
    cli("check", *suite, "--engine", faulty, "--calibrate", "--json", "new.json", fault="rounding")
    store, replace, states = BaselineStore(Path("baselines")), Path.replace, []
    (platform,) = store.platforms("sample")

    def look_then_replace(self, target):
        states.append(
            tuple(store.load(platform, "sample", case).baseline.trace.digests for case in ("whole", "decode"))
        )
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", look_then_replace)
    assert cli("refresh", "--from", "new.json").code == 0
    assert len(set(states)) == 3


def test_a_saved_result_is_accepted_only_whole_and_calibrated(cli, suite):
    options = [*suite, "--baselines", "fresh"]
    cli("check", *options, "--json", "plain.json")
    assert "no calibration" in cli("refresh", "--from", "plain.json", "--baselines", "fresh").err
    for index in (1, 2):
        cli("check", *options, "--calibrate", "--shard", f"{index}/2", "--json", f"{index}.json")
    assert cli("refresh", "--from", "1.json", "--baselines", "fresh").code == 125
    assert not Path("fresh").exists()
    assert cli("refresh", "--from", "1.json", "2.json", "--baselines", "fresh").code == 0
    assert snapshot("fresh") == snapshot("baselines")


@pytest.mark.parametrize(
    ("pattern", "damage", "words"),
    [
        ("whole.json", lambda data: data[:100], "is corrupt"),
        ("whole.json", lambda data: b"<<<<<<< HEAD\n" + data, "merge conflict"),
        ("whole.json", lambda data: data.replace(b'"scatter": 0', b'"scatter": -0'), "floor.scatter"),
        ("whole.json", lambda data: data.replace(b'"arrays": "', b'"arrays": "../'), "arrays"),
        ("whole.*.safetensors", lambda data: data[:-1] + b"x", "does not match the hash"),
    ],
)
def test_a_corrupt_baseline_is_named_and_can_be_recorded_again(cli, suite, pattern, damage, words):
    (path,) = Path("baselines").rglob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    done = cli("check", *suite, "-k", "whole")
    assert (
        (done.code, done.case()["verdict"]) == (125, "error") and words in done.out and path.name in done.out
    )
    assert cli("refresh", *suite, "-k", "whole").code == 0


def test_a_newer_baseline_is_neither_read_nor_overwritten(cli, suite):
    (path,) = Path("baselines").rglob("whole.json")
    path.write_text(json.dumps({"format": 3}))
    for command in ("check", "refresh"):
        done = cli(command, *suite, "-k", "whole")
        assert done.code == 125 and "Upgrade pplreg" in done.text
    assert json.loads(path.read_text()) == {"format": 3}


def test_baselines_survive_autocrlf(cli, suite):
    for path in Path("baselines").rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("check", *suite, "--exact").code == 0
    assert "no baseline changed" in cli("refresh", *suite).out


def test_no_case_id_writes_outside_its_folder(cli, suite, tmp_path):
    text = Path("suite.toml").read_text()
    Path("suite.toml").write_text(text.replace('"whole"', '"../../../x"').replace('"decode"', '"/x"'))
    assert cli("refresh", *suite, "--baselines", "a/b/c").code == 0
    assert {len(path.parts) for path in snapshot("a")} == {5} and len(snapshot("a")) == 4
    assert cli("check", *suite, "--baselines", "a/b/c").code == 0
