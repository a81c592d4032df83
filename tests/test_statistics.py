"""The judge, on simulated models whose noise and faults are known."""

from dataclasses import replace

import numpy as np
import pytest

from pplreg.core.findings import Control
from pplreg.core.result import CaseResult, Rung, Verdict
from pplreg.core.settings import Settings
from pplreg.core.trace import Trace
from pplreg.judge import rungs
from pplreg.judge.compare import FALSE_ALARM_RATE, Limits, compare
from pplreg.judge.floor import ceiling, measure_floor
from pplreg.judge.reruns import rate_bound
from pplreg.report.comparisons import comparison_record
from pplreg.report.evidence import at_fault
from pplreg.report.shared_paths import what_failures_share


class Simulation:
    """Logits with noise that varies by token, and that the tokens of a chunk partly share."""

    def __init__(self, seed, chunks=2, tokens=127, noise=0.05, correlation=0.02, flips=0.0):
        self.random = np.random.default_rng(seed)
        self.logits = self.random.normal(size=(chunks, tokens, 24)) * 2.5
        self.targets = self.random.integers(24, size=(chunks, tokens, 1))
        self.noise = noise * self.random.lognormal(0, 0.5, (chunks, tokens, 1))
        self.correlation, self.flips = correlation, flips
        self.reference = self.run()
        self.floor = measure_floor(self.reference, [self.run(), self.run()], heavy_tails=flips > 0)

    def run(self, fault=lambda logits: logits):
        shape = self.logits.shape
        shared = self.random.normal(size=(shape[0], 1, 1)) * self.correlation**0.5 * self.logits / 5
        flipped = (self.random.random((*shape[:2], 1)) < self.flips) * 30
        logits = fault(self.logits) + self.noise * (self.random.normal(size=shape) * (1 + flipped) + shared)
        logprobs = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
        ids = np.argsort(-logprobs)[..., :5]
        return Trace(
            first_position=128,
            digests=tuple(f"{digest:016x}" for digest in self.random.integers(1 << 62, size=shape[0])),
            nll=-np.take_along_axis(logprobs, self.targets, -1)[..., 0],
            entropy=-(np.exp(logprobs) * logprobs).sum(axis=-1),
            top_ids=ids,
            top_logprobs=np.take_along_axis(logprobs, ids, -1),
        )

    def judge(self, fault=lambda logits: logits):
        return compare(self.reference, self.run(fault), self.floor, Limits())


def failed(comparison):
    return {measure.name for measure in comparison.measures if measure.failed}


@pytest.mark.parametrize(
    "kind", [{}, {"chunks": 1, "tokens": 79}, {"noise": 0.001}, {"chunks": 6}, {"flips": 0.02}], ids=str
)
def test_noise_raises_no_alarm_and_stays_far_from_the_limits(kind):
    shares = np.array(
        [[m.value / m.limit for m in Simulation(seed, **kind).judge().measures] for seed in range(300)]
    )
    assert np.abs(shares).max() < 1
    # A rate of one in millions cannot be counted, but the spread shows how far off each limit is.
    assert ((1 - np.abs(shares.mean(axis=0))) / shares.std(axis=0))[:3].min() > 0.9 * Limits().z()


def test_the_budget_of_false_alarms_is_spread_over_the_suite():
    from statistics import NormalDist

    for size in (1, 50, 2000):
        assert 2 * NormalDist().cdf(-Limits(size).z()) * size * 24 <= FALSE_ALARM_RATE * 1.001


def disturbed(where, size):
    def fault(logits):
        noise = np.zeros_like(logits)
        noise[where] = np.random.default_rng(0).normal(size=logits.shape)[where] * size
        return logits + noise

    return fault


@pytest.mark.parametrize(
    ("fault", "measure"),
    [
        (disturbed(np.s_[:], 0.15), "scatter"),
        (lambda logits: logits * 1.03, "sharpness"),
        (lambda logits: logits * 0.97, "sharpness"),
        (disturbed(np.s_[1, 40:72], 0.45), "window"),
        (disturbed(np.s_[0, 7], 6.0), "token"),
    ],
)
def test_each_kind_of_fault_is_caught_by_its_measure(fault, measure):
    assert sum(measure in failed(Simulation(seed).judge(fault)) for seed in range(40)) >= 38


@pytest.mark.parametrize(
    "kind", [{}, {"chunks": 1, "tokens": 79}, {"noise": 0.001}, {"flips": 0.02}], ids=str
)
def test_what_a_pass_would_have_caught_is_caught_nine_times_in_ten(kind):
    quiet, caught = Simulation(0, noise=1e-9), []
    distance_of_unit_noise = quiet.judge(disturbed(np.s_[:], 0.01)).change.distance.mean() / 0.01
    for seed in range(100):
        simulation = Simulation(seed, **kind)
        total, scatter = simulation.judge().would_catch
        run = simulation.run()
        shifted = replace(run, nll=run.nll + total * (-1) ** seed)
        noisy = simulation.judge(disturbed(np.s_[:], scatter / distance_of_unit_noise))
        caught.append(
            [compare(simulation.reference, shifted, simulation.floor, Limits()).failed, noisy.failed]
        )
    assert np.mean(caught, axis=0).min() >= 0.9


def test_a_significant_but_tiny_bias_passes():
    simulation = Simulation(0, chunks=400, correlation=0)
    comparison = simulation.judge(lambda logits: logits * 1.001)
    sharpness = next(m for m in comparison.measures if m.name == "sharpness")
    assert abs(sharpness.value) > 6 * simulation.floor.entropy / simulation.reference.nll.size**0.5
    assert not comparison.failed


def test_the_start_of_a_drift_is_reported():
    assert (
        "from position 188 on"
        in comparison_record(Simulation(0).judge(disturbed(np.s_[:, 60:], 1.0))).evidence[0]
    )


def test_perturbations_that_change_no_bit_measure_nothing():
    trace = Simulation(0).reference
    assert measure_floor(trace, [trace, trace]) is None


def test_only_known_backends_refuse_a_high_floor():
    platforms = ("cpu-x86_64-avx2", "cuda-nvidia-h100", "metal-apple-m2")
    cpu, cuda, metal = (ceiling(platform, ["f16", "f32"], Settings(), False) for platform in platforms)
    assert cpu[0] < cuda[0] and (cpu[1], cuda[1], metal[1]) == (True, True, False)


def test_the_bound_on_a_rate_has_95_percent_confidence():
    clean_hunts = np.random.default_rng(0).binomial(60, rate_bound(60), 100_000) == 0
    assert clean_hunts.mean() == pytest.approx(0.05, abs=0.003)


def test_the_ladders_interval_covers_the_true_change():
    covered = 0
    for seed in range(200):
        simulation, rung = Simulation(seed, chunks=4, correlation=0), Rung(type="Q4_0")
        rungs.fill(rung, simulation.reference, simulation.run(), np.zeros(1))
        covered += rung.change_interval[0] < 0 < rung.change_interval[1]
    assert 180 <= covered <= 198


def test_what_failures_share():
    def cases(*rows):
        return [
            CaseResult(id=str(at), verdict=verdict, traits=traits)
            for at, (verdict, *traits) in enumerate(rows)
        ]

    bad, good = Verdict.REGRESSED, Verdict.IDENTICAL
    decode = cases((bad, "decode", "f16"), (bad, "decode", "q4"), (good, "batch", "f16"))
    assert what_failures_share(decode) == "only decode fail (2 of 2 such cases)"
    assert "every case" in what_failures_share(decode[:2])
    assert what_failures_share(decode[1:]) is None
    by_a_size = cases(*[(bad, "f16")] * 2, *[(good, "f16")] * 9, (good, "q4"))
    assert what_failures_share(by_a_size) is None


def test_twins_that_are_equally_far_from_float32_blame_neither():
    found = [at_fault(Control(distances)) for distances in ((0.1, 0.11), (0.1, 0.9), (0.9, 0.1))]
    assert found == [None, "twin", "case"]
