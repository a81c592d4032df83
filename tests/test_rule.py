"""Each cell of the rule for excuses, through the command line, with a stored reference and a live one."""

from pathlib import Path

import pytest
from conftest import edit_suite, misspell, move_to_another_platform, snapshot

import pplreg

pytestmark = pytest.mark.usefixtures("no_search")

# Only the twin of `whole` runs SOFT_MAX, and an engine can lack the architecture of `other` alone.
SUITE = """
[defaults]
quantize = "F16"
corpus = "sample"
ctx_size = 64
batch_size = 64
chunks = 2
threads = 1
flash_attn = "on"

[[case]]
id = "whole"
model = "generated://tiny"
parity = ["flash-attn"]

[[case]]
id = "other"
model = "generated://qwen3?layers=1"
parity = []
"""
RUN = ["--suite", "suite.toml"]
OLD_GGML = 'const char *ggml_version(void) { return "0.9.4"; }'


@pytest.fixture(autouse=True)
def suite_file(cli):
    Path("suite.toml").write_text(SUITE)


def no_architecture(engine):
    return misspell(engine, b"\0qwen3", b"\0qwen0")


def no_tensor(engine):
    return misspell(engine, b"blk.%d.attn_q_norm", b"blk.%d.attn_q_nrom")


@pytest.fixture(params=["stored", "live"])
def held(request, cli):
    """Checks one engine against another, as baselines or with --against."""

    def check(reference, tested, *more):
        if request.param == "live":
            return cli("check", *RUN, "--engine", tested, "--against", reference, *more)
        assert cli("refresh", *RUN, "--engine", reference, "--accept-failures").code == 0
        return cli("check", *RUN, "--engine", tested, *more)

    return check


def standings(done, case):
    return {each["standing"] for each in done.case(case)["outcomes"] if "standing" in each}


def test_sound_and_sound_passes(held, with_fault):
    done = held(with_fault(), with_fault("rounding"), "--strict")
    assert (done.code, standings(done, "whole")) == (0, set())
    assert {each["check"] for each in done.case("whole")["outcomes"]} >= {
        "run",
        "rerun",
        "ops",
        "baseline",
        "twin",
    }


def test_sound_and_failed_fails(held, with_fault):
    done = held(with_fault(), with_fault("softmax-gain"))
    assert (done.code, done.verdicts) == (1, {"whole": "inconsistent", "other": "identical"})


@pytest.mark.parametrize("damage", [no_architecture, no_tensor])
def test_sound_and_unsupported_is_a_lost_ability(held, with_fault, damage):
    edit_suite("parity = []", "parity = []\noptional = true")
    done = held(with_fault(), damage(with_fault()))
    assert (done.code, standings(done, "other")) == (1, {"lost"}) and "an ability was lost" in done.out


@pytest.mark.parametrize(
    ("damage", "strict", "code"),
    [(no_architecture, [], 0), (no_architecture, ["--strict"], 1), (no_tensor, [], 1)],
)
def test_an_older_engine_may_lack_an_architecture_but_not_a_tensor(held, with_fault, damage, strict, code):
    assert held(with_fault(), damage(with_fault(more=OLD_GGML)), *strict).code == code


def test_refresh_on_an_older_engine_leaves_the_baselines_of_what_it_lacks(cli, with_fault):
    assert cli("refresh", *RUN).code == 0
    (path,) = Path("baselines").rglob("other.json")
    before = path.read_bytes()
    assert cli("refresh", *RUN, "--engine", no_architecture(with_fault(more=OLD_GGML))).code == 0
    assert cli("refresh", *RUN, "--engine", no_architecture(with_fault())).code == 1
    assert path.read_bytes() == before


def test_failed_and_sound_is_mended(held, with_fault):
    done = held(with_fault("crash"), with_fault())
    assert (done.code, done.case("whole")["verdict"], standings(done, "whole")) == (
        0,
        "equivalent",
        {"mended"},
    )
    assert "mended: the reference fails in its run" in done.out


def test_logits_may_move_where_that_mends_a_wrong_op(held, with_fault):
    done = held(with_fault("scale"), with_fault())
    assert (done.code, done.case("whole")["verdict"]) == (0, "equivalent") and "moved toward" in done.out


def test_a_mend_does_not_cover_a_wrong_graph(held, with_fault):
    done = held(with_fault("softmax-gain"), with_fault("wrong-epsilon"), "-k", "whole")
    assert (done.code, done.case()["verdict"]) == (1, "regressed")


@pytest.mark.parametrize(
    ("held", "fault"),
    [
        *(("stored", fault) for fault in ("softmax-gain", "scale", "race", "crash")),
        *(("live", fault) for fault in ("softmax-gain", "softmax-abort", "scale", "race", "nan")),
    ],
    indirect=["held"],
)
def test_failed_and_failed_alike_is_inherited(held, with_fault, fault):
    done = held(with_fault(fault), with_fault(f"{fault},rounding"), "--strict", "--junit", "r.xml")
    assert (done.code, standings(done, "whole")) == (0, {"inherited"}) and "inherited" in done.out
    assert "<failure" not in Path("r.xml").read_text() and pplreg.load("last.json").exit_code == 0


@pytest.mark.parametrize(
    ("held", "before", "after"),
    [
        ("stored", "softmax-gain", "softmax-loss"),  # larger
        ("live", "softmax-gain", "softmax-loss"),
        ("live", "softmax-gain", "softmax-segv"),  # of another kind
        ("stored", "softmax-abort", "softmax-segv"),  # by another signal
        ("stored", "softmax-gain", "softmax-gain,scale"),  # in another check
        ("live", "race", "crash"),
    ],
    indirect=["held"],
)
def test_failed_and_failed_otherwise_fails(held, with_fault, before, after):
    assert held(with_fault(before), with_fault(after), "-k", "whole").code == 1


def test_a_run_that_inherited_failures_hide_whole_is_not_measured(held, with_fault):
    done = held(with_fault("crash"), with_fault("crash,rounding"), "-k", "whole")
    assert done.code == 125 and "hides all else" in done.out


def test_failed_and_unsupported_is_not_measured(held, with_fault):
    edit_suite("layers=1", "layers=2")
    done = held(with_fault("nan"), no_architecture(with_fault()))
    assert (done.code, done.case("other")["verdict"]) == (125, "error")


def test_unsupported_and_sound_is_judged_by_itself(held, with_fault):
    done = held(no_architecture(with_fault()), with_fault(), "--strict")
    assert (done.code, done.case("other")["verdict"]) == (0, "equivalent")
    assert {twin["twin"] for twin in done.case("other")["parity"]} >= {"flash-attn", "fusion", "threads"}


def test_unsupported_and_failed_fails(held, with_fault):
    assert held(no_architecture(with_fault()), with_fault("fused-bias"), "-k", "other").code == 1


def test_unsupported_and_unsupported_is_skipped(held, with_fault):
    done = held(no_architecture(with_fault()), no_architecture(with_fault("rounding")), "--strict")
    assert (done.code, done.case("other")["verdict"]) == (0, "skipped")
    assert "unknown model architecture" in done.out


@pytest.fixture
def no_reference(cli):
    """For `other`, which is optional."""
    edit_suite("parity = []", "parity = []\noptional = true")
    assert cli("refresh", *RUN, "-k", "whole").code == 0


def test_none_and_sound_is_judged_by_itself_unless_strict(cli, no_reference):
    done = cli("check", *RUN)
    assert (done.code, done.verdicts["other"]) == (0, "equivalent") and "have no baseline" in done.out
    assert cli("check", *RUN, "--strict").verdicts["other"] == "incomparable"
    assert cli("check", *RUN, "--exact").case("other")["needs"] == "a baseline"
    assert cli("check", *RUN, "-k", "other", "--baselines", "empty").code == 125


def test_none_and_failed_fails(cli, no_reference, with_fault):
    assert cli("check", *RUN, "-k", "other", "--engine", with_fault("fused-bias")).code == 1


@pytest.mark.parametrize(("damage", "verdict"), [(no_architecture, "skipped"), (no_tensor, "error")])
def test_none_and_unsupported_is_skipped_if_the_engine_says_why(
    cli, no_reference, with_fault, damage, verdict
):
    assert cli("check", *RUN, "--engine", damage(with_fault())).verdicts == {
        "whole": "identical",
        "other": verdict,
    }


def test_a_case_can_ask_for_an_engine_of_some_age(cli, no_reference):
    edit_suite("optional = true", 'optional = true\nneeds_architecture = "not-yet-written"')
    assert cli("check", *RUN).verdicts["other"] == "skipped"


@pytest.fixture
def yarn_shift():
    """`other` now meets a fault of the registry."""
    edit_suite('qwen3?layers=1"\nparity = []', 'llama?yarn=4.0"\nparity = ["plain"]\ncache_op = "shift"')


def test_none_and_failed_passes_if_the_registry_has_that_very_failure(cli, yarn_shift, with_fault):
    done = cli("check", *RUN, "-k", "other", "--strict")
    assert (done.code, standings(done, "other")) == (0, {"known"}) and "a second time" in done.case()["known"]
    for fault in ("crash", "scale"):
        assert cli("check", *RUN, "-k", "other", "--engine", with_fault(fault)).code == 1


def test_the_registry_does_not_overrule_a_reference(held, with_fault):
    """In this model the attention factor is 1, so the shift is sound though the registry's trigger is met."""
    edit_suite('qwen3?layers=1"\nparity = []', 'llama"\nparity = ["plain"]\ncache_op = "shift"')
    edit_suite(
        '"shift"', '"shift"\nbatch_size = 128\ncache_sequence = 1\nrope_scaling = "yarn"\nrope_scale = 1.0'
    )
    done = held(with_fault(), with_fault("second-sequence"), "-k", "other")
    assert done.code == 1 and "known" not in standings(done, "other")


def test_refresh_records_a_fault_of_the_registry_with_its_size(cli, yarn_shift):
    assert "recorded with their failures" in cli("refresh", *RUN).out
    assert standings(cli("check", *RUN, "--strict"), "other") == {"inherited"}
    move_to_another_platform()  # its logits are wrong, so they are no reference there
    done = cli("check", *RUN)
    assert (done.code, standings(done, "other"), done.case("other")["baseline_ppl"]) == (0, {"known"}, None)


def test_refresh_names_the_flag_and_then_keeps_what_was_accepted(cli, with_fault):
    options = [*RUN, "--engine", with_fault("softmax-gain")]
    refused = cli("refresh", *options, "--json", "run.json")
    assert refused.code == 1 and "--accept-failures" in refused.out and not Path("baselines").exists()
    assert cli("refresh", "--from", "run.json", "--accept-failures").code == 0
    accepted = snapshot("baselines")
    assert "no baseline changed" in cli("refresh", *options).out
    assert cli("refresh", *RUN, "--engine", with_fault("softmax-loss")).code == 1
    assert snapshot("baselines") == accepted
    assert "mended" in cli("refresh", *RUN).out and cli("check", *options).code == 1


@pytest.mark.parametrize(("fault", "warned"), [("race", True), ("softmax-gain", False)])
def test_refresh_says_that_a_recorded_race_may_fail_again(cli, with_fault, fault, warned):
    done = cli("refresh", *RUN, "--engine", with_fault(fault), "--accept-failures")
    assert (done.code, "a race strikes anew" in done.out) == (0, warned)


def test_what_was_not_measured_cannot_be_accepted(cli, with_fault):
    done = cli("refresh", *RUN, "--engine", with_fault("tokenizer-dies"), "--accept-failures")
    assert done.code == 125 and not Path("baselines").exists()


def test_a_failure_that_only_a_live_reference_had_is_not_recorded(cli, with_fault):
    sides = ["--engine", with_fault("softmax-gain"), "--against", with_fault("softmax-gain,rounding")]
    assert cli("check", *RUN, *sides, "--calibrate", "--json", "run.json").code == 0
    assert "not recorded: whole" in cli("refresh", "--from", "run.json").out
