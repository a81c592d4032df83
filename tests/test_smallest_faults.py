"""The smallest fault that the audit catches, for each op, type and kind of device.

After a change to an allowance, write the table anew and read its diff:

    python tests/test_smallest_faults.py > tests/smallest_faults.txt
"""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from op_samples import ONE_TOKEN, TYPES, sample, sound_output, with_source

from pplreg.core.backends import BACKENDS, CPUS, backend_named
from pplreg.engine.protocol import Device, Inventory
from pplreg.exact.call import Operand
from pplreg.exact.chain import Chain, Step
from pplreg.exact.table import DEFINITIONS

HEADER = """\
# The smallest fault that the audit catches in the calls of op_samples.py, relative to the output's size.
# gain: all values are scaled. scatter: noise is added to all values. row: noise is added to one row.
# An op that sorts gets the noise on its keys, and a gain is no fault there. @1 marks a single token.
# x86 also stands for BLAS, and gpu for every GPU backend but CUDA. test_smallest_faults.py writes this file.
# gain | scatter | row | op | devices | types"""
FAULTS = ("gain", "scatter", "row")
SLACK = 1.2  # a stated fault is at most so many times the smallest that is caught


def cuda_with(*features):
    return Inventory((Device(0, "CUDA0", "", "cuda", True, features=features),), ()).rounds("cuda")


# Each with its ways to round, and the types of weights that its tensor cores take.
DEVICES = {
    "x86": (CPUS["x86_64"].rounds, ()),
    "arm": (CPUS["arm64"].rounds, ()),
    "gpu": (backend_named("metal").rounds, ()),
    "a100": (cuda_with("USE_GRAPHS"), ()),
    "h100": (cuda_with("USE_GRAPHS", "NATIVE_FP8"), ("f8_e4m3",)),
    "blackwell": (cuda_with("NATIVE_FP8", "BLACKWELL_NATIVE_FP4"), ("f8_e4m3", "mxfp4", "nvfp4")),
    "unknown": (backend_named("unheard-of").rounds, ()),
}
SUBJECTS = [(op, name, device) for op in DEFINITIONS for name in TYPES.get(op, ["f32"]) for device in DEVICES]


def excess(call, output):
    return Chain([Step(call, {})]).deviation(0, Operand.of(output)).excess


class Subject:
    """A sound kernel's output, to which faults are added."""

    def __init__(self, op, type_name, device):
        rounds, tensor_cores = DEVICES[device]
        self.call = replace(sample(op, type_name), rounds=rounds)
        self.sorts = self.call.type == "i32"
        tensor_cores = () if type_name.endswith(ONE_TOKEN) else tensor_cores
        self._sound = self.call[0] if self.sorts else sound_output(self.call, tensor_cores)
        size = np.sqrt(np.square(self._sound[np.isfinite(self._sound)]).mean())
        self._noise = size * np.random.default_rng(1).normal(size=self._sound.shape)

    def caught(self, fault, size):
        values = self._sound * (1 + size) if fault == "gain" else self._sound + size * self._noise
        if fault == "row":
            rows = np.arange(values.size).reshape(values.shape) // values.shape[-1]
            values = np.where(rows == rows.max() // 2, values, self._sound)
        if self.sorts:
            values = np.argsort(values)[..., -self.call.shape[-1] :]
        return excess(self.call, values) > 1

    def smallest(self, fault):
        """In two digits, a little over the threshold, so that the last bits of numpy cannot tip it."""
        if self.sorts and fault == "gain":
            return "-"
        low, high = 1e-9, 1e-8
        while not self.caught(fault, high):
            assert high < 100, f"{self.call.op}: no {fault} is caught"
            low, high = high, 4 * high
        while high > 1.01 * low:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if self.caught(fault, middle) else (middle, high)
        return f"{1.08 * high:.1e}"


@cache
def stated():
    lines = Path(__file__).with_name("smallest_faults.txt").read_text().splitlines()
    rows = ([cell.strip() for cell in line.split("|")] for line in lines if not line.startswith("#"))
    return {
        (op, name, device): dict(zip(FAULTS, sizes, strict=True))
        for *sizes, op, devices, types in rows
        for name, device in product(types.split(), DEVICES if devices == "all" else devices.split())
    }


def test_the_table_has_every_op_and_every_record():
    assert set(stated()) == set(SUBJECTS)
    records = [*BACKENDS.values(), *CPUS.values()]
    features = {name for record in records for name in record.rounds_by_feature}
    possible = {record.rounds_with(listed) for record in records for listed in ((), features)}
    assert possible <= {rounds for rounds, _ in DEVICES.values()}


@pytest.mark.parametrize("op", DEFINITIONS)
def test_the_smallest_fault_that_is_caught_is_as_stated(op):
    for key in (key for key in SUBJECTS if key[0] == op):
        subject = Subject(*key)
        assert not subject.caught("gain", 0), f"{key}: a sound kernel is blamed"
        for fault, size in stated()[key].items():
            if size != "-":
                assert subject.caught(fault, float(size)), f"{key}: a {fault} of {size} is no longer caught"
                assert not subject.caught(fault, float(size) / SLACK), (
                    f"{key}: a smaller {fault} is caught now"
                )


@pytest.mark.parametrize("op", ["MUL_MAT", "MUL_MAT_ID"])
@pytest.mark.parametrize("type_name", ["mxfp4", "nvfp4"])
def test_only_blackwell_may_round_activations_to_four_bits(op, type_name):
    h100, blackwell = (Subject(op, type_name, device) for device in ("h100", "blackwell"))
    assert all(h100.caught(fault, size) for fault in ("gain", "scatter") for size in (0.05, 0.1))
    assert h100.caught("row", 0.1)
    in_four_bits = sound_output(h100.call, [type_name])
    assert excess(blackwell.call, in_four_bits) < 1 < excess(h100.call, in_four_bits)


@pytest.mark.parametrize("type_name", ["f8_e4m3", "mxfp4", "nvfp4"])
def test_a_single_token_gets_no_allowance_for_tensor_cores(type_name):
    single = Subject("MUL_MAT", type_name + ONE_TOKEN, "blackwell").call
    assert excess(single, sound_output(single, [type_name])) > 1


@pytest.mark.parametrize("op", ["MUL_MAT", "MUL_MAT_ID"])
@pytest.mark.parametrize("outlier", [1, 1e3, 5e4])
def test_eight_bit_floats_may_underflow_beside_one_huge_activation(op, outlier):
    h100, a100 = (Subject(op, "f8_e4m3", device).call for device in ("h100", "a100"))
    x = h100[1]
    x[0, 0, 0, 0] = outlier
    h100, a100 = (with_source(call, 1, x) for call in (h100, a100))
    output = sound_output(h100, ["f8_e4m3"])
    assert excess(h100, output) < 1 < excess(a100, output)


def table():
    devices, types = defaultdict(list), defaultdict(list)
    for op, name, device in SUBJECTS:
        subject = Subject(op, name, device)
        devices[op, name, " | ".join(f"{subject.smallest(fault):7}" for fault in FAULTS)].append(device)
    for (op, name, sizes), alike in devices.items():
        types[f"{sizes} | {op:17} | {'all' if len(alike) == len(DEVICES) else ' '.join(alike):35}"].append(
            name
        )
    return "\n".join([HEADER, *(f"{start} | {' '.join(names)}" for start, names in types.items())])


if __name__ == "__main__":
    print(table())
