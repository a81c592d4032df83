"""Cache operations, and the twins that find a fault with no baseline."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from pplreg.core.script import Edit, script
from pplreg.core.settings import Settings

OPS = ["shift", "rewind", "copy", "restore", "mixed"]
TWO = ["--quantize", "F16", "-f", "sample", "-c", 64, "-b", 128, "-t", 1, "--chunks", 2, "-fa", "on"]


def failing_twins(done):
    return {
        twin["twin"]
        for twin in done.case()["parity"]
        if any(abs(m["value"]) > m["limit"] for m in twin["comparison"]["measures"])
    }


@given(
    st.integers(4, 100),
    st.integers(1, 400),
    st.none() | st.integers(1, 9),
    st.booleans(),
    st.sampled_from([None, *OPS]),
    st.data(),
)
def test_each_sequence_is_scored_on_its_own_tokens(ctx_size, batch_size, step, ramp, op, data):
    """Played on a model of the cache, in which a cell is a position and a token."""
    sequence = data.draw(st.integers(0, max(0, batch_size // ctx_size - 1)))
    try:
        settings = Settings(
            ctx_size, batch_size, step=step, ramp=ramp and bool(step), cache_op=op, cache_sequence=sequence
        )
    except ValueError:
        assume(False)
    chunks, cells, scored = data.draw(st.integers(1, settings.sequences)), {}, []
    for each in script(settings, chunks):
        if isinstance(each, Edit):
            own = cells.get(each.sequence, [])
            cells[each.sequence] = {
                "drop": lambda own=own, edit=each: [cell for cell in own if cell[0] < edit.argument],
                "shift": lambda own=own, edit=each: [(at + edit.argument, token) for at, token in own],
            }.get(each.action, lambda edit=each: list(cells[edit.argument]))()
            continue
        assert 0 < sum(len(span.tokens) for span in each) <= settings.call_size
        for span in each:
            for at in span.tokens:
                cells.setdefault(span.sequence, []).append((at + span.offset, (span.chunk, at, span.decoy)))
                if at in span.scored(settings.first_scored):
                    assert cells[span.sequence] == [(n, (span.chunk, n, False)) for n in range(at + 1)]
                    scored.append((span.chunk, at))
    assert sorted(scored) == [(c, at) for c in range(chunks) for at in range(settings.first_scored, ctx_size)]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("unified", [[], ["--kv-unified"]], ids=["apart", "unified"])
def test_a_cache_operation_agrees_with_plain_decoding(cli, op, unified):
    done = cli("refresh", "generated://gemma3", *TWO, "--cache-op", op, "--cache-sequence", 1, *unified)
    assert done.code == 0 and {"plain", "alone"} <= {twin["twin"] for twin in done.case()["parity"]}


@pytest.mark.parametrize("op", ["shift", "rewind", "copy", "restore"])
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
