"""Each run happens once, within the machine's cores and memory, and their order changes nothing."""

import os
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import edit_suite

from pplreg.core.runs import Role
from pplreg.engine.build import discovery
from pplreg.engine.engine import Engine
from pplreg.engine.machine import fast_cores
from pplreg.engine.pool import Capacity, EnginePool, Need, PoolStopped
from pplreg.inputs.suite import load_suite
from pplreg.runner import runner
from pplreg.store.files import cache_dir

MORE_CASES = """
[[case]]
id = "step{step}-{quantize}"
matrix.step = [2, 5]
matrix.quantize = ["F16", "Q4_0"]
parity = ["whole-chunk", "flash-attn"]
"""
needs_two_cores = pytest.mark.skipif(fast_cores() < 2, reason="needs two cores")


@pytest.fixture
def six_cases(cli, suite):
    Path("suite.toml").write_text(Path("suite.toml").read_text() + MORE_CASES)
    assert cli("refresh", *suite).code == 0
    return suite


def most_at_once(executed):
    return max(sum(other.started <= each.started < other.ended for other in executed) for each in executed)


def without_timings(done):
    return {case["id"]: case | {"tokens_per_second": None} for case in done.json["cases"]}


def test_equal_runs_happen_once(cli, suite, requests):
    assert cli("check", *suite).code == 0
    # Each case and its rerun. The twin of `decode` is the run of `whole`.
    assert len(requests) == len({each.request for each in requests}) == 4
    for rerun in (each for each in requests if each.request.repeat):
        (first,) = (each for each in requests if each.request.job == rerun.request.job and each is not rerun)
        assert first.process != rerun.process


@needs_two_cores
def test_bits_and_verdicts_follow_neither_the_order_nor_the_workers(cli, six_cases, faulty, requests):
    options, fault = [*six_cases, "--engine", faulty], "rounding,late-decode,softmax-gain"
    requests.clear()
    alone = cli("check", *options, "--jobs", 1, fault=fault)
    assert most_at_once(requests) == 1 and len(set(alone.verdicts.values())) > 2
    requests.clear()
    together = cli("check", *options, "--jobs", 2, fault=fault)
    assert most_at_once(requests) == 2 and without_timings(together) == without_timings(alone)
    assert together.json["notes"] == alone.json["notes"]
    defaults, *cases = Path("suite.toml").read_text().split("[[case]]")
    Path("suite.toml").write_text("[[case]]".join([defaults, *reversed(cases)]))
    assert without_timings(cli("check", *options, "--jobs", 1, fault=fault)) == without_timings(alone)
    stopped = [cli("check", *options, "--fail-fast", "--jobs", n, fault=fault) for n in (1, 2)]
    assert stopped[0].verdicts == stopped[1].verdicts and len(stopped[0].verdicts) == 1
    assert "short of memory" not in stopped[1].out


@needs_two_cores
def test_the_cores_are_never_oversubscribed(cli, suite, requests):
    edit_suite("threads = 1", f"threads = {fast_cores()}")
    done = cli("check", *suite, "--jobs", 8)
    assert done.code == 0 and most_at_once(requests) == 1 and "only 1 can run at a time" in done.err


def test_with_little_memory_one_process_lives_at_a_time(cli, suite, requests, monkeypatch):
    monkeypatch.setattr(runner, "available_memory", lambda: 1)
    assert cli("check", *suite, "--jobs", 2, "--exact").code == 0 and most_at_once(requests) == 1


def test_a_run_that_is_killed_for_memory_gets_the_machine_to_itself(cli, suite, faulty):
    Path("starve-once").touch()
    done = cli("check", *suite, "--engine", faulty, fault="starved")
    assert done.code == 0 and "tried again with nothing else loaded" in done.out


def test_against_equal_bits_need_no_calibration(cli, suite, faulty, requests):
    done = cli("check", *suite, "--engine", faulty, "--against", "bundled")
    assert set(done.verdicts.values()) == {"identical"} and done.case("decode")["parity"]
    assert not any(each.request.nudge for each in requests)
    assert set(
        cli("check", *suite, "--engine", faulty, "--against", "bundled", fault="rounding").verdicts.values()
    ) == {"equivalent"}
    assert {each.request.role for each in requests if each.request.nudge} == {Role.AGAINST}


def test_against_a_change_to_the_twin_alone_is_still_judged(cli, suite, faulty):
    edit_suite('parity = ["whole-chunk"]', 'parity = ["flash-attn"]')
    done = cli(
        "check", *suite, "-k", "whole", "--engine", faulty, "--against", "bundled", fault="softmax-gain"
    )
    assert (done.code, done.verdicts) == (1, {"whole": "inconsistent"})


def test_the_rerun_of_the_baselines_bits_is_brief_and_that_of_others_is_whole(cli, suite, faulty, requests):
    def rerun(fault):
        requests.clear()
        assert cli("check", *suite, "-k", "decode", "--engine", faulty, fault=fault).code == 0
        (request,) = (each.request for each in requests if each.request.repeat)
        return request.brief, len(request.batches)

    assert (rerun(None), rerun("rounding")) == ((True, 1), (False, 3))


def test_twins_and_reruns_can_wait_for_the_bits_to_change(cli, suite, faulty, requests):
    edit_suite('parity = ["whole-chunk"]', 'parity = ["whole-chunk"]\nrecheck_unchanged = false')
    options = [*suite, "-k", "decode", "--engine", faulty]
    assert cli("check", *options).code == 0 and len(requests) == 1
    assert cli("check", *options, "-k", "whole", fault="race").verdicts["whole"] == "nondeterministic"
    assert cli("check", *options, fault="rounding").case()["parity"]
    assert cli("refresh", *options, fault="late-decode").verdicts == {"decode": "inconsistent"}


def test_generated_cases_have_the_twins_that_real_models_wait_with():
    def twins(case):
        return {
            (kind, case.quantize, case.settings.step == 1, case.settings.flash_attn) for kind in case.parity
        }

    cases = load_suite("default").cases
    always = set().union(*(twins(case) for case in cases if case.generated and case.recheck_unchanged))
    waiting = [case for case in cases if not case.recheck_unchanged]
    assert waiting and all(twins(case) <= always for case in waiting)


@pytest.mark.parametrize(("given", "expected"), [({}, True), ({"OMP_WAIT_POLICY": "active"}, False)])
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_threads_spin_briefly_unless_the_user_has_chosen(engine, monkeypatch, given, expected):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with closing(engine.worker(True)) as worker:
        assert (b"GOMP_SPINCOUNT" in Path(f"/proc/{worker.pid}/environ").read_bytes()) == expected


@pytest.fixture
def engine():
    with closing(Engine(discovery.bundled(), "cpu", 10)) as opened:
        yield opened


def waits(pool, need):
    """Whether the need has to wait. It ends the pool."""
    granted = threading.Event()

    def ask():
        try:
            with pool.lease(need):
                granted.set()
        except PoolStopped:
            pass

    thread = threading.Thread(target=ask)
    thread.start()
    waited = not granted.wait(0.5)
    pool.stop()
    thread.join()
    return waited


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, False),
        ({"cores": 3}, True),
        ({"host_bytes": 60}, True),
        ({"device_bytes": 60}, True),
        ({"alone": True}, True),
    ],
    ids=str,
)
def test_the_pool_keeps_to_its_capacity(engine, more, expected):
    pool, need = EnginePool(Capacity(4, 4, 100, 100)), {"cores": 2, "host_bytes": 50, "device_bytes": 50}
    with pool.lease(Need(engine, True, **need)):
        assert waits(pool, Need(engine, True, **need | more)) == expected


def test_an_idle_process_is_reused_or_gives_up_its_memory(engine):
    pool, need = EnginePool(Capacity(2, 2, 100, 0)), Need(engine, True, 1, host_bytes=60)
    with pool.lease(need) as first:
        pass
    with pool.lease(need) as second:
        assert second is first
    with pool.lease(Need(engine, True, 1, host_bytes=60, avoid_process=first.pid)) as third:
        assert third is not first and not first.alive


def test_the_largest_idle_process_gives_up_its_memory_first(engine):
    pool, huge = EnginePool(Capacity(4, 4, 100, 100)), Need(engine, False, 1, device_bytes=60)
    with pool.lease(huge) as large, pool.lease(Need(engine, True, 1, host_bytes=1)) as small:
        pass
    with pool.lease(Need(engine, False, 1, device_bytes=60, avoid_process=large.pid)):
        assert small.alive and not large.alive


SWITCHED = (("GGML_SWITCH", "1"),)


@pytest.mark.parametrize(
    ("env", "worth", "expected"), [((), 2, False), (SWITCHED, 2, True), (SWITCHED, 1, False)]
)
def test_few_gpu_runs_with_their_own_variables_share_one_process(engine, monkeypatch, env, worth, expected):
    monkeypatch.setattr("pplreg.engine.pool._WORTH_A_PROCESS", worth)
    pool, need = EnginePool(Capacity(4, 4, 100, 100)), Need(engine, False, 1, env)
    with pool.lease(need):
        assert waits(pool, need) == expected


@pytest.mark.parametrize(
    ("on_cpu", "busy", "lane", "expected"),
    [
        (True, "long", "long", True),
        (True, "long", "plain", False),
        (False, "turns", "turns", True),
        (False, "turns", "plain", False),
        (False, "plain", "long", False),
    ],
)
def test_a_full_lane_leaves_room_for_the_others(engine, on_cpu, busy, lane, expected):
    pool, need = EnginePool(Capacity(4, 4, 100, 100)), Need(engine, on_cpu, 1, lane=busy)
    with pool.lease(need), pool.lease(need):
        assert waits(pool, Need(engine, on_cpu, 1, lane=lane)) == expected


@pytest.mark.parametrize(("age", "expected"), [(0, False), (60, True)])
def test_lanes_are_open_while_shaders_are_being_compiled(engine, monkeypatch, age, expected):
    monkeypatch.setattr(engine, "_launch", replace(engine._launch, pipeline_keeper=engine._launch.reducer))
    os.utime(cache_dir("pipelines"), (time.time() - age,) * 2)
    pool, need = EnginePool(Capacity(4, 4, 100, 100)), Need(engine, False, 1, lane="turns")
    with pool.lease(need), pool.lease(need):
        assert waits(pool, need) == expected


@pytest.mark.parametrize("lane", ["huge", "plain"])
def test_huge_runs_go_one_at_a_time_beside_the_others(engine, lane):
    pool = EnginePool(Capacity(4, 4, 100, 100))
    with pool.lease(Need(engine, False, 1, lane="huge")):
        assert waits(pool, Need(engine, False, 1, lane=lane)) == (lane == "huge")
