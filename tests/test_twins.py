"""Cache operations, and the twins that find a fault with no baseline."""

import pytest
from conftest import edit_suite

OPS = ["shift", "rewind", "copy", "restore", "mixed"]
TWO = ["--quantize", "F16", "-f", "sample", "-c", 64, "-b", 128, "-t", 1, "--chunks", 2, "-fa", "on"]


def failing_twins(done):
    return {
        twin["twin"]
        for twin in done.case()["parity"]
        if any(abs(m["value"]) > m["limit"] for m in twin["comparison"]["measures"])
    }


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("unified", [[], ["--kv-unified"]], ids=["apart", "unified"])
def test_a_cache_operation_agrees_with_plain_decoding(cli, op, unified):
    done = cli("refresh", "generated://gemma3", *TWO, "--cache-op", op, "--cache-sequence", 1, *unified)
    assert done.code == 0 and {"plain", "alone"} <= {twin["twin"] for twin in done.case()["parity"]}


@pytest.mark.parametrize("op", ["shift", "rewind", "copy", "restore"])
@pytest.mark.slow_variants
def test_a_wrong_cache_operation_is_found_on_its_own_sequence_alone(cli, faulty, op):
    options = ["generated://tiny", *TWO, "--engine", faulty, "--cache-op", op]
    done = cli("check", *options, "--cache-sequence", 1, fault="second-sequence")
    assert done.code == 1 and f"the cache operation {op} disagrees with plain decoding" in done.out
    assert not failing_twins(cli("check", *options, fault="second-sequence"))


def test_an_operation_that_the_cache_lacks_is_an_error(cli):
    done = cli("check", "generated://rwkv7", *TWO, "--cache-op", "rewind")
    assert done.code == 125 and "cannot drop this model's cache" in done.out


@pytest.mark.parametrize(
    ("fault", "twin"), [("fused-bias", "fusion"), ("last-thread", "threads"), ("many-rows", "alone")]
)
def test_each_twin_finds_its_kind_of_fault(cli, faulty, fault, twin):
    done = cli("check", "generated://tiny", *TWO, "--engine", faulty, fault=fault)
    # The planted scalings happen once for each thread, so that twin sees them too.
    assert done.code == 1 and {twin} <= failing_twins(done) <= {twin, "threads"}


def twins(done, state):
    return [
        each["subject"]
        for each in done.case()["outcomes"]
        if (each["check"], each["state"]) == ("twin", state)
    ]


def test_a_kernel_that_reads_unwritten_memory_fails_only_its_dirty_twin(cli, suite, faulty):
    edit_suite('parity = ["whole-chunk"]', 'parity = ["whole-chunk", "dirty"]')
    options = [*suite, "-k", "decode", "--engine", faulty]
    assert twins(cli("check", *options), "sound") == ["whole-chunk", "dirty"]
    done = cli("check", *options, fault="reads-padding")
    assert (done.code, twins(done, "failed"), done.json["culprits"][0]["op"]) == (1, ["dirty"], "ROPE")
    assert "the same case with dirty memory gave a NaN" in done.out


def test_a_masked_cell_must_not_move_a_single_bit(cli, suite, faulty, no_search):
    edit_suite('parity = ["whole-chunk"]', 'parity = ["dirty"]')
    done = cli("check", *suite, "-k", "whole", "--engine", faulty, fault="reads-masked")
    assert (done.code, twins(done, "failed")) == (1, ["dirty"]) and "nothing has written" in done.out
    assert not done.case()["comparison"]["measures"]  # on clean memory it has the baseline's bits


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("just-past-scratch", "ROPE wrote up to 1 bytes past its scratch space"),
        ("past-own-scratch", "ROPE wrote up to"),
        ("far-past-scratch", "an op wrote up to 5001 bytes"),
    ],
)
def test_a_write_past_the_scratch_space_fails_though_it_moves_no_bit(cli, suite, faulty, fault, words):
    options = [*suite, "-k", "whole", "--engine", faulty]
    done = cli("check", *options, fault=fault)
    assert (done.verdicts, done.json["culprits"][0]["op"]) == ({"whole": "crashed"}, "ROPE")
    assert words in done.out


def test_an_op_may_use_the_last_byte_of_its_scratch_space(cli, suite, faulty):
    done = cli("check", *suite, "--engine", faulty, fault="fills-scratch")
    assert set(done.verdicts.values()) == {"identical"}


def test_an_optional_path_of_the_backend_gets_a_twin(cli, suite, faulty, no_search):
    edit_suite('parity = ["whole-chunk"]', 'parity = ["switches"]')
    done = cli("check", *suite, "-k", "whole", "--engine", faulty, fault="forced-path")
    assert (done.code, twins(done, "failed")) == (1, ["switches GGML_CPU_TILED_MM_FORCE"])
    assert twins(done, "sound") == ["switches GGML_CPU_TILED_MM"]


NEW_PATH = """
void ggml_compute_forward_get_rows(const void *params, struct ggml_tensor *node) {
    ((void (*)(const void *, struct ggml_tensor *))kernel(__func__))(params, node);
    if (getenv("GGML_CPU_NEW_PATH")) scale(node, 0, ggml_nelements(node), 1.5f);
    if (getenv("GGML_CPU_NEW_DEBUG")) abort();
}
"""


def test_a_switch_that_the_branch_adds_is_tried_unasked(cli, suite, faulty, with_fault, no_search):
    options = [*suite, "-k", "whole", "--engine", with_fault(more=NEW_PATH), "--against", faulty]
    done = cli("check", *options)
    assert (done.code, twins(done, "failed")) == (1, ["switches GGML_CPU_NEW_PATH"])
    assert "GGML_CPU_NEW_PATH unset disagrees with GGML_CPU_NEW_PATH=1" in done.out


def test_a_large_ubatch_is_held_against_usual_ones(cli, with_fault, no_search):
    engine = with_fault(more=NEW_PATH.replace('getenv("GGML_CPU_NEW_PATH")', "node->ne[1] > 512"))
    sizes = ["-c", 520, "-b", 520, "-ub", 520, "--chunks", 1, "-t", 1]
    done = cli("check", "generated://llama?width=64&layers=1", "-f", "sample", *sizes, "--engine", engine)
    assert done.code == 1 and "ubatches of 520 disagrees with ubatches of 512" in done.out


def test_a_cache_has_the_room_that_is_asked_for(cli, with_fault, no_search):
    wrapper = """
    void ggml_compute_forward_set_rows(const void *params, struct ggml_tensor *node) {
        if (node->ne[1] >= 5000) scale(node->src[0], 0, 64, 2);
        ((void (*)(const void *, struct ggml_tensor *))kernel(__func__))(params, node);
    }"""
    done = cli("check", "generated://tiny", *TWO, "--cache-size", 5000, "--engine", with_fault(more=wrapper))
    assert done.code == 1 and "a cache with room to spare disagrees with plain decoding" in done.out


def test_the_repacking_twin_finds_the_pinned_engines_own_fault(cli, small):
    def check(model):
        done = cli("check", f"generated://{model}", "--quantize", "Q4_0", *small)
        if "repack" not in [twin["twin"] for twin in done.case()["parity"]]:
            pytest.skip("this CPU repacks no weights")
        return done

    assert not failing_twins(check("qwen3"))
    done = check("deepseek2?heads=1")
    assert (
        done.case()["verdict"] == "inconsistent"
        and "only repacking on is off the float32 CPU reference" in done.out
    )


@pytest.mark.parametrize(
    "flags",
    [
        ["--cache-op", "mixed", "-b", 512],
        ["--cache-op", "shuffle"],
        ["--cache-sequence", 4],
        ["--ramp"],
        ["--traffic-seed", 3],
        ["--cache-op", "traffic", "--traffic-events", "shuffle"],
        ["--cache-op", "traffic", "--traffic-events", ""],
        ["--cache-size", 100],
        ["-ot", "ffn_up"],
        ["-ot", "(=CPU"],
        ["--rope-scale", "nan"],
    ],
)
def test_wrong_settings_exit_2(cli, flags):
    assert cli("check", "generated://tiny", *flags).code == 2


def test_a_split_by_tensor_needs_flash_attention(cli):
    done = cli("score", "generated://tiny", "-sm", "tensor", "-fa", "off")
    assert done.code == 2 and "needs flash attention" in done.err


def test_an_override_that_matches_no_tensor_is_an_error(cli, small):
    done = cli("score", "generated://tiny", *small, "--cpu-moe")
    assert done.code == 125 and "has no tensor like" in done.out
