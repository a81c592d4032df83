"""Other versions of llama.cpp: PPLREG_TEST_ENGINES lists install prefixes that hold llama-perplexity."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import pplreg
from pplreg.commands import compare
from pplreg.inputs.zoo.recipe import recipe_of
from pplreg.store.files import cache_dir, shipped

PREFIXES = [Path(name) for name in os.environ.get("PPLREG_TEST_ENGINES", "").split(os.pathsep) if name]
LARGE_BATCH = ["-f", "sample", "-c", 128, "-b", 128, "-t", 1, "--chunks", 1, "-fa", "on"]  # reaches BLAS
GPU_SUITE = """
[defaults]
model = "generated://tiny"
quantize = "F16"
corpus = "sample"
ctx_size = 12
batch_size = 12
ubatch_size = 1  # a software driver takes minutes to compile the shaders for larger batches
chunks = 1
threads = 1
flash_attn = "off"
parity = ["cpu"]
requires = "gpu"

[[case]]
id = "full"

[[case]]
id = "partial"
gpu_layers = 2
op_offload = false
"""


@pytest.fixture(params=PREFIXES or [None], ids=lambda prefix: prefix and prefix.name)
def foreign(request, monkeypatch):
    if request.param is None:
        pytest.skip("set PPLREG_TEST_ENGINES to install prefixes of llama.cpp")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # BLAS then adds up in one order
    return request.param


@pytest.fixture
def vulkan(cli, monkeypatch):
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")  # a software device counts only when it is named
    for prefix in PREFIXES:
        if (
            any(prefix.glob("lib/libggml-vulkan*"))
            and cli("doctor", "--engine", prefix, "--backend", "vulkan").code == 0
        ):
            Path("gpu.toml").write_text(GPU_SUITE)
            return ["--suite", "gpu.toml", "--engine", prefix, "--backend", "vulkan"]
    pytest.skip("needs a Vulkan build in PPLREG_TEST_ENGINES, and a driver such as mesa-vulkan-drivers")


def printed_by(prefix, arguments, *patterns):
    """The numbers in llama-perplexity's output. On a busy machine, it may exit before it has printed them."""
    for _ in range(8):
        command = [prefix / "bin/llama-perplexity", "-dev", "none", *map(str, arguments)]
        text = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
        if all(found := [re.search(pattern, text) for pattern in patterns]):
            return [float(each[1]) for each in found]
    pytest.fail(text)


@pytest.mark.parametrize("flags", [["-c", 128, "-b", 512], ["-c", 256, "-b", 96, "-ub", 64]])
def test_score_is_that_builds_own_perplexity(cli, foreign, tiny, flags):
    shared = [
        str(word)
        for word in ("-m", tiny, "-f", shipped("data") / "sample.txt", "--chunks", 5, "-t", 1, *flags)
    ]
    (expected,) = printed_by(foreign, shared, r"PPL = ([\d.]+) ")
    # A random model's perplexity is in the thousands; this is 0.0001 at a perplexity of 100.
    assert cli("score", *shared, "--engine", foreign).case()["ppl"] == pytest.approx(expected, rel=1e-6)


def test_compare_gives_that_builds_own_divergence(cli, foreign, tiny, quantized):
    shared = ["-f", shipped("data") / "sample.txt", "--chunks", 8, "-c", 64, "-b", 64, "-t", 1]
    base, other = ["--kl-divergence-base", "logits"], quantized("Q4_0")
    printed_by(foreign, ["-m", tiny, *shared, *base], r"PPL = ([\d.]+) ")
    (found,) = cli("compare", tiny, other, *shared, "--engine", foreign).json["divergences"]
    ours = {r"Mean PPL\(Q\)/PPL\(base\)": found["ppl_ratio"], "Same top p": 100 * found["same_top"]}
    rows = {"Mean": "mean", "Maximum": "max", "99.9%": "p999", "99.0%": "p99", "Median": "median"}
    ours |= {f"{row} +KLD": found["kl"][key] for row, key in rows.items()}
    rows |= {"Minimum": "min", "RMS": "rms"}
    ours |= {f"{row} +Δp": 100 * found["probability_change"][key] for row, key in rows.items()}
    patterns = [rf"{label} *: +(-?[\d.]+)" for label in ours]
    theirs = printed_by(foreign, ["-m", other, *shared, *base, "--kl-divergence"], *patterns)
    # It keeps the reference in 16 bits, and prints percentages with three decimals.
    for (label, figure), expected in zip(ours.items(), theirs, strict=True):
        assert figure == pytest.approx(expected, abs=1e-3 if label.endswith("p") else 1e-4), label


def test_another_version_is_only_rounding_away(cli, suite, foreign):
    done = cli("check", *suite, "--engine", foreign)
    assert (done.code, set(done.verdicts.values())) == (0, {"equivalent"})


def test_going_from_blas_to_8_bit_activations_is_told_and_does_not_fail(cli, foreign):
    if not any(foreign.glob("lib/libggml-blas*")):
        pytest.skip("needs a build with BLAS")
    done = cli("check", "generated://tiny", "--quantize", "Q8_0", *LARGE_BATCH, "--against", foreign)
    assert (done.code, done.case()["verdict"]) == (0, "equivalent")
    assert "it takes 8-bit activations in blocks of 32, and took unrounded activations" in done.out


@pytest.mark.slow
def test_real_offload_agrees_with_the_cpu_and_a_fallback_is_flagged(cli, vulkan):
    done = cli("refresh", *vulkan)
    full, partial = (done.case(name)["provenance"]["run"] for name in ("full", "partial"))
    assert done.code == 0 and [twin["twin"] for twin in done.case()["parity"]] == ["cpu"]
    assert (full["layers_offloaded"], partial["layers_offloaded"], full["layers"]) == (3, 2, 3)
    assert (
        "ROPE" in full["ops"]["vulkan"]
        and "ROPE" not in full["ops"]["cpu"]
        and "ROPE" in partial["ops"]["cpu"]
    )
    assert set(cli("check", *vulkan, "--strict").verdicts.values()) == {"identical"}

    (path,) = Path("baselines").rglob("partial.json")
    stored = json.loads(path.read_text())
    stored["provenance"]["run"]["ops"] = full["ops"]
    path.write_text(json.dumps(stored))
    flagged = cli("check", *vulkan, "-k", "partial")
    assert flagged.code == 0 and "ROPE" in flagged.case()["fallbacks"] and "went untested" in flagged.out
    assert (
        cli("check", *vulkan, "-k", "partial", "--strict", "--calibrate", "--json", "moved.json").code == 125
    )
    for arguments in ([*vulkan, "-k", "partial", "--strict"], ["--from", "moved.json"]):
        path.write_text(json.dumps(stored))
        accepted = cli("refresh", *arguments)
        assert (accepted.code, accepted.case()["update"]) == (0, "changed")
        assert cli("check", *vulkan, "-k", "partial", "--strict").code == 0


def test_a_case_that_needs_more_memory_than_the_gpu_has_is_skipped(cli, vulkan):
    Path("gpu.toml").write_text(GPU_SUITE.replace('id = "full"', 'id = "full"\ngpu_memory = 5000'))
    done = cli("check", *vulkan, "-k", "full")
    assert done.case()["evidence"] == ["needs 5000 GiB of free GPU memory"] and done.code == 125


def test_a_tensor_that_the_gpu_does_not_take_skips_the_case_and_one_that_it_takes_does_not(cli, vulkan):
    for size, verdict in ((5000, "skipped"), (0.01, "new")):
        Path("gpu.toml").write_text(GPU_SUITE.replace('id = "full"', f'id = "full"\nlargest_tensor = {size}'))
        case = cli("refresh", *vulkan, "-k", "full").case()
        assert (case["verdict"] if size > 1 else case["update"]) == verdict
        assert ("does not support a tensor of 5000 GiB" in str(case["evidence"])) == (size > 1)


def test_compare_on_a_gpu_gives_the_same_figures_in_windows_of_two_contexts(vulkan, monkeypatch):
    options = {"engine": vulkan[3], "backend": "vulkan", "corpus": "sample", "flash_attn": "off"}
    options |= {"quantize": "F16", "ctx_size": 8, "batch_size": 8, "ubatch_size": 1, "chunks": 8}
    models = ("generated://tiny", "generated://tiny?seed=9")
    at_once = pplreg.compare(*models, **options).divergences
    chunk_bytes = 4 * 4 * (1 + recipe_of("tiny").parameters["vocabulary"])
    monkeypatch.setattr(compare, "_WINDOW_BYTES", {"long": 3 * chunk_bytes})
    assert pplreg.compare(*models, **options).divergences == at_once and at_once[0].kl.mean > 0.1


@pytest.mark.slow
def test_a_case_of_a_gpus_size_is_never_given_to_the_cpu(cli, vulkan, requests):
    """An optional case with no baseline gets every twin, whatever its `parity` says."""
    assert cli("refresh", *vulkan, "-k", "partial").code == 0
    for size, backends in (("", {"vulkan", "cpu"}), ("gpu_memory = 0.01", {"vulkan"})):
        case = f'id = "full"\noptional = true\nparity = ["whole-chunk"]\nstep = 2\n{size}'
        Path("gpu.toml").write_text(GPU_SUITE.replace('id = "full"', case))
        requests.clear()
        assert cli("check", *vulkan, "-k", "full").code == 0
        assert {each.request.job.backend for each in requests} == backends


def test_pipelines_are_kept_for_other_processes_and_damaged_ones_made_again(cli, vulkan, tiny, small):
    def score():
        done = cli("score", tiny, *small, *vulkan[2:])
        return done.case()["ppl"], {path: path.read_bytes() for path in cache_dir("pipelines").iterdir()}

    first, kept = score()
    for path, content in kept.items():
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    again, mended = score()
    assert again == first and len([path for path in kept if mended[path] == kept[path]]) > 3


FIRST_DAY = """
[[case]]
id = "beside-blas"
gpu_layers = 0
optional = true

[[case]]
id = "wide-heads"
model = "generated://rwkv7?head_size=128&layers=1&hidden=64"
"""


def test_a_gpus_first_day_ends_in_a_strict_pass(cli, vulkan, no_search, monkeypatch):
    """Vulkan's scan takes every head for one of 64."""
    Path("gpu.toml").write_text(GPU_SUITE + FIRST_DAY)
    options = [*vulkan, "--skip", "partial"]
    first = cli("check", *options)
    assert first.code != 0 and first.verdicts["beside-blas"] == "skipped"
    assert first.verdicts["wide-heads"] in ("inconsistent", "nondeterministic", "nonfinite")
    assert cli("refresh", *options, "--accept-failures").code == 0
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "00")  # another runner names the same device otherwise
    done = cli("check", *options, "--strict")
    assert (done.code, done.verdicts["full"]) == (0, "identical") and done.case("wide-heads")["known"]


@pytest.mark.slow
def test_a_named_device_is_the_one_that_runs(cli, vulkan):
    done = cli("check", *vulkan[:4], "-k", "full", "--backend", "auto", "--device", "vulkan0")
    run = done.case()["provenance"]["run"]
    assert (run["backend"], len(run["devices"])) == ("vulkan", 1) and done.case()["parity"]
    assert "in use)" in cli("doctor", *vulkan[2:]).out
    assert cli("doctor", *vulkan[2:], "--device", "Vulkan1").code == 125


def test_the_cpu_backend_of_a_gpu_build_uses_no_gpu(cli, vulkan, tiny, small):
    done = cli("check", tiny, *small, "--engine", vulkan[3], "--backend", "cpu")
    assert list(done.case()["provenance"]["run"]["ops"]) == ["cpu"] and done.json["platform"].startswith(
        "cpu-"
    )


def test_locate_blames_no_op_of_another_version(cli, foreign):
    done = cli(
        "locate",
        "generated://tiny",
        "--quantize",
        "Q4_0",
        *LARGE_BATCH,
        "--engine",
        foreign,
        "--against",
        "bundled",
        "--budget",
        0.1,
    )
    assert (done.code, done.json["culprits"]) == (0, [])
    assert {"MUL_MAT", "FLASH_ATTN_EXT"} <= {error["op"] for error in done.json["op_errors"]}


@pytest.mark.slow
def test_a_gpu_that_runs_no_matmul_does_not_pass(cli, vulkan):
    # Vulkan has no kernel for this type, so the engine quietly gives its matmuls to the CPU.
    Path("gpu.toml").write_text(GPU_SUITE + '[[case]]\nid = "ternary"\nquantize = "TQ1_0"\n')
    mixed = cli("refresh", *vulkan)
    assert mixed.code == 0 and "its matmuls stayed on the CPU" in mixed.case("ternary")["warnings"][0]
    assert mixed.case("full")["warnings"] == mixed.case("partial")["warnings"] == []
    alone = cli("check", *vulkan, "-k", "ternary", "--junit", "r.xml", "--annotations")
    assert (alone.code, alone.verdicts) == (125, {"ternary": "identical"})
    assert alone.out.count("the GPU was not measured") == 2 and 'errors="1"' in Path("r.xml").read_text()


@pytest.mark.slow
def test_against_another_backend_says_that_the_limits_are_wider(cli, vulkan):
    options = [*vulkan[:4], "--backend", "auto", "-k", "full", "--against", "bundled"]
    done = cli("check", *options)
    assert done.code == 0 and "the limits are three times as wide" in done.out
    for demand in ("--strict", "--exact"):
        assert cli("check", *options, demand).verdicts == {"full": "incomparable"}


@pytest.mark.slow
def test_a_known_failure_of_the_cpu_twin_leaves_the_gpu_judged(cli, vulkan):
    Path("gpu.toml").write_text(
        GPU_SUITE.replace('id = "full"', 'id = "full"\nknown = "a CPU fault"\nknown_platforms = "cpu-*"')
    )
    assert cli("check", *vulkan, "-k", "full").verdicts == {"full": "incomparable"}
    recorded = cli("refresh", *vulkan, "-k", "full")
    assert recorded.case()["update"] == "new" and "it passes now" in recorded.out


def test_a_gpus_census_is_its_rerun_only_where_all_bits_are_the_baselines(cli, vulkan, requests):
    def passes_on_the_gpu(command):
        requests.clear()
        assert cli(command, *vulkan, "-k", "full").code == 0
        own = [each for each in requests if each.request.job.backend == "vulkan" and not each.request.nudge]
        assert own[0].process not in [each.process for each in own[1:]]
        return [each.request.census for each in own]

    assert passes_on_the_gpu("refresh") == [False, True, False]
    assert passes_on_the_gpu("check") == [False, True]
