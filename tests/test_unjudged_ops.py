"""Audits that die, and ops that an audit cannot judge."""

from pathlib import Path

import pytest
from conftest import edit_suite


@pytest.fixture
def quantized(cli, suite):
    edit_suite('"F16"', '"Q8_0"')
    assert cli("refresh", *suite, "-k", "whole").code == 0
    return [*suite, "-k", "whole"]


@pytest.mark.parametrize("command", ["check", "refresh"])
def test_a_crash_during_an_audit_is_a_crash(cli, quantized, faulty, no_search, command):
    done = cli(command, *quantized, "--engine", faulty, fault="slight-gain,unreadable")
    assert (done.code, done.case()["verdict"]) == (1, "crashed") and "exact arithmetic" in done.out


def test_an_op_that_looks_wrong_and_cannot_be_judged_is_never_passed_or_recorded(cli, quantized, with_fault):
    options = [*quantized, "--engine", with_fault("slight-gain,hinted")]
    done = cli("check", *options)
    assert done.code == 125 and "MUL_MAT" in done.out and "cannot be judged" in done.out
    for more in ([], ["--accept-failures"]):
        assert cli("refresh", *options, "--baselines", "new", *more).code == 125
    assert not Path("new").exists()
    assert cli("check", *options, "--against", "bundled").code == 125
    assert cli("check", *options, "--against", with_fault("slight-gain,rounding,hinted")).code == 0


def test_a_new_parameter_alone_is_harmless(cli, quantized, with_fault):
    assert cli("refresh", *quantized, "--engine", with_fault("rounding,hinted")).code == 0


def test_a_new_op_with_no_reference_is_the_first_suspect(cli, suite, with_fault):
    done = cli("check", *suite, "-k", "whole", "--engine", with_fault("noisy,renamed"))
    assert (done.code, done.json["culprits"][0]["op"]) == (1, "NEWGLU")
    assert "no exact reference" in done.out and "how the graph is built" not in done.out


def test_such_an_op_is_found_by_its_bits_where_the_reference_has_it_too(cli, suite, with_fault):
    sides = ["--engine", with_fault("scale,renamed"), "--against", with_fault("renamed")]
    (culprit,) = cli("check", *suite, "-k", "whole", *sides).json["culprits"]
    assert (culprit["op"], culprit["layer"]) == ("NEWGLU", 1)


def test_an_op_that_is_given_other_parameters_is_named(cli, suite, with_fault):
    done = cli("check", *suite, "-k", "whole", "--engine", with_fault("rounding,wrong-epsilon"))
    assert (done.code, [each["op"] for each in done.json["culprits"]]) == (1, ["RMS_NORM"])


def test_an_op_within_its_limits_is_named_if_it_errs_far_more_than_the_references(cli, suite, faulty):
    edit_suite("threads = 1", "threads = 1\ntolerance.total = 1e-6")
    done = cli("check", *suite, "-k", "whole", "--engine", faulty, fault="rounding,rough-attention")
    assert done.case()["audit"]["times_rounding"] < 1
    assert (done.code, [each["op"] for each in done.json["culprits"]]) == (1, ["FLASH_ATTN_EXT"])
