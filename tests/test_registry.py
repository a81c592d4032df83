"""What the registry of known faults awaits on each platform. No engine runs."""

import shlex

import pytest

from benchmarks.reach.candidates import candidates
from pplreg.cli.commands import _suite
from pplreg.cli.parser import make_parser
from pplreg.core.outcomes import Outcome, Signature
from pplreg.engine.machine import slug
from pplreg.engine.supervisor import EngineDied, failure_of
from pplreg.inputs.known_faults import avoided, awaiting, explaining, known_faults, meets
from pplreg.inputs.suite import load_suite, single_case
from pplreg.inputs.zoo.recipe import row_names

METAL, VULKAN, HOST = "metal-apple-m2", "vulkan-nvidia-h100-80gb-hbm3", "cpu-arm64-neon"
RWKV_CASES = {"zoo-state-rwkv6-128-ramp", "zoo-state-rwkv7-128-ramp"}
NO_KERNEL = (
    "ggml-metal/ggml-metal-device.m:869: ggml_metal_encoder_set_pipeline: "
    "nil Metal pipeline (missing kernel; see compile_pipeline log above)"
)


def generated(address, **settings):
    (case,) = single_case(f"generated://{address}", **settings).cases
    return case


def own_faults(case, platform):
    """Leaves out those that every platform has."""
    return {fault.name for fault in awaiting(case, platform) if "*" not in fault.platforms}


def crash(signal, *log):
    assertion = failure_of(EngineDied("crashed", f"died of {signal}", list(log), signal)).assertion
    signature = Signature(kind="crash", signal=signal, assertion=assertion and assertion.text)
    return Outcome(check="run", state="failed", signature=signature)


@pytest.mark.parametrize("fault", known_faults(), ids=lambda fault: fault.name)
def test_a_condition_names_only_what_exists(fault):
    """Evaluation stops at the first false part, so each name is also tried alone."""
    for model in row_names():
        meets(generated(model), fault.when)
    for condition in (fault.when, fault.needed):
        for name in set(compile(condition, fault.name, "eval").co_names) - set(dir(str)):
            meets(generated("llama"), name)


@pytest.mark.parametrize("fault", known_faults(), ids=lambda fault: fault.name)
def test_a_command_meets_its_own_condition(fault):
    words = shlex.split(fault.command)
    arguments = make_parser().parse_args(words[words.index("pplreg") + 1 :])
    suite, _ = _suite(arguments)
    cases = suite.select(arguments.select) if getattr(arguments, "select", None) else suite.cases
    if any(each.switch and words[0] == f"{each.switch}=1" for each in fault.signatures):  # it runs the twin
        cases = [case.model_copy(update={"parity": ["switches"]}) for case in cases]
    assert any(meets(case, fault.when) for case in cases)


def test_the_fault_of_one_switch_excuses_no_other():
    case = generated("qwen3", step=1).model_copy(update={"parity": ["switches"]})

    def excused(switch):
        signature = Signature(kind="disagreement", size=1)
        outcome = Outcome(check="twin", subject=f"switches {switch}", state="failed", signature=signature)
        return explaining(case, outcome, "cuda-nvidia-h200", "cpu-x86_64") is not None

    assert (excused("GGML_CUDA_GRAPH_OPT"), excused("GGML_CUDA_P2P")) == (True, False)


@pytest.mark.parametrize("suite", ["default", "full"])
@pytest.mark.parametrize("platform", [METAL, VULKAN])
def test_only_rwkv_awaits_a_fault_of_metal_or_vulkan(suite, platform):
    assert {case.id for case in load_suite(suite).cases if own_faults(case, platform)} == RWKV_CASES


def test_only_nvidias_vulkan_avoids_padded_rows_of_experts():
    thin, plain = generated("qwen3-moe"), generated("qwen3-moe?expert_hidden=64")
    assert [fault.name for fault in avoided(thin, VULKAN)] == ["vulkan-padded-expert-rows"]
    assert not avoided(plain, VULKAN)
    assert avoided(generated("qwen3-moe?expert_hidden=64", lora="generated"), VULKAN)  # rows of its rank
    assert not avoided(thin, "vulkan-amd-radeon") + avoided(thin, "cuda-nvidia-h200")


def test_only_the_largest_activations_overflow_and_only_with_the_tensor_api():
    cases, name = [each.case for each in candidates()], "metal-tensor-offset-overflow"
    awaited = {case.id for case in cases if name in own_faults(case, "metal-apple-m5-max")}
    assert awaited == {"zoo-huge-activations-f16", "zoo-huge-activations-q8_0"}
    assert not any(name in own_faults(case, "metal-apple-m4-max") for case in cases)


@pytest.mark.parametrize(
    ("address", "failure"),
    [
        (
            "rwkv6?head_size=32",
            crash("SIGABRT", "ggml-metal/ggml-metal-device.cpp:719: GGML_ASSERT(C / H == 64) failed"),
        ),
        ("kimi-linear?state=256", crash("SIGABRT", NO_KERNEL)),
        ("moe?used=3", crash("SIGSEGV")),
    ],
)
def test_a_crash_of_metal_is_excused_only_as_its_source_gives_it(address, failure):
    case = generated(address)
    assert explaining(case, failure, METAL, HOST)
    assert not explaining(case, failure, VULKAN, HOST)
    assert not explaining(generated(address.partition("?")[0]), failure, METAL, HOST)
    assert not explaining(case, crash("SIGABRT", "ggml.c:7: GGML_ASSERT(other) failed"), METAL, HOST)


@pytest.mark.parametrize(
    ("address", "settings"),
    [
        ("qrwkv6?head_size=128", {}),
        ("qwen3.5?state=16", {}),
        ("moe?used=3", {"ubatch_size": 16}),
        ("moe?used=3", {"quantize": "NVFP4"}),
        ("moe?used=3", {"cpu_moe": True, "op_offload": False}),
    ],
)
def test_nothing_is_awaited_where_metal_runs_other_code(address, settings):
    assert not own_faults(generated(address, **settings), METAL)


@pytest.mark.parametrize(
    ("gpu", "races"),
    [
        ("cuda NVIDIA H100 80GB HBM3", True),
        ("cuda NVIDIA H20", True),
        ("cuda NVIDIA GH200 480GB", True),
        ("cuda NVIDIA B200", True),
        ("cuda NVIDIA GB10", True),
        ("cuda NVIDIA GeForce RTX 5070 Ti", True),
        ("cuda NVIDIA RTX PRO 6000 Blackwell Server Edition", True),
        ("cuda NVIDIA A100-SXM4-80GB", False),
        ("cuda NVIDIA GeForce RTX 4090", False),
        ("cuda NVIDIA RTX 5000 Ada Generation", False),
        ("cuda Quadro RTX 5000", False),
        ("rocm AMD Instinct MI300X", False),
    ],
)
def test_the_race_of_gemma_4_needs_hopper_or_later(gpu, races):
    case = generated("gemma4", step=1, flash_attn="on")
    assert ("shared-cache-race" in own_faults(case, slug(gpu))) == races


@pytest.mark.parametrize(
    ("platform", "rows", "races"),
    [
        ("cuda-nvidia-l4", 46, True),
        ("musa-mtt-s4000", 46, True),
        ("rocm-amd-instinct-mi300x", 45, True),
        ("rocm-amd-instinct-mi300x", 46, False),
        ("rocm-amd-radeon-rx-7900-xtx", 45, False),
    ],
)
def test_the_race_of_experts_follows_the_rows_of_a_block(platform, rows, races):
    case = generated(f"qwen3-moe?expert_hidden={rows}", quantize="Q8_0")
    assert ("expert-rows-race" in own_faults(case, platform)) == races
