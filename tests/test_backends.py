"""The backends' records, and how a device's ways to round follow from them."""

import platform
import subprocess
import sys
from contextlib import closing

import pytest

from pplreg.core import backends
from pplreg.core.backends import NO_WAYS, Rounds, backend_named
from pplreg.engine.build import discovery
from pplreg.engine.engine import Engine
from pplreg.engine.protocol import Device, Inventory


def test_the_records_can_be_read_before_any_install():
    code = f"import runpy; print(*runpy.run_path({backends.__file__!r})['GPU_BACKENDS'])"
    done = subprocess.run(
        [sys.executable, "-I", "-S", "-c", code], capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == list(backends.GPU_BACKENDS)


@pytest.mark.parametrize(
    ("machine", "rounds"),
    [("AMD64", NO_WAYS), ("aarch64", Rounds.HALF_SUMS), ("riscv64", backend_named("vulkan").rounds)],
)
def test_a_cpu_rounds_by_its_architecture(machine, rounds, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert backend_named("cpu").rounds == rounds


def test_a_feature_counts_only_for_the_backend_that_lists_it():
    cuda = Device(0, "CUDA0", "", "cuda", True, features=("NATIVE_FP8",))
    vulkan = Device(1, "Vulkan0", "", "vulkan", True, features=("BLACKWELL_NATIVE_FP4",))
    inventory = Inventory((cuda, vulkan), ())
    assert inventory.rounds("cuda") == backend_named("cuda").rounds | Rounds.FP8_ACTIVATIONS
    assert inventory.rounds("vulkan") == backend_named("vulkan").rounds


def test_the_engine_lists_a_devices_features_and_reads_the_switch_on_record():
    with closing(Engine(discovery.bundled(), "cpu", 60)) as engine:
        (cpu,) = (device for device in engine.inventory.devices if device.name == "CPU")
        assert "REPACK" in cpu.features
        assert engine.contents.holds(backend_named("cpu").fusion_switch)
