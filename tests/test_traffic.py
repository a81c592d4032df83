"""The scripts that edit the cache, and a server's traffic on the real engine."""

from collections import defaultdict

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pplreg.core.errors import Unsupported
from pplreg.core.script import script
from pplreg.core.settings import EVENTS, Settings
from pplreg.core.steps import EVERY, CacheCan, Edit
from pplreg.inputs.suite import load_suite

THIN = "?width=64&hidden=64&heads=2&head_size=64"
TRAFFIC = ["--cache-op", "traffic", "-f", "sample", "-c", 128, "-b", 256, "-t", 1, "--chunks", 2, "-fa", "on"]


class Cache:
    """A model of one, in which a sequence maps positions to tokens."""

    def __init__(self):
        self.sequences, self.saved = defaultdict(dict), {}

    def edit(self, edit):
        def within(at):
            return at >= edit.start and (edit.stop == EVERY or at < edit.stop)

        own, everything = self.sequences[edit.sequence], edit.sequence == EVERY
        match edit.action:
            case "clear" | "drop" if everything:
                self.sequences.clear()
            case "drop":
                self.sequences[edit.sequence] = {at: token for at, token in own.items() if not within(at)}
            case "keep":
                self.sequences = defaultdict(dict, {edit.sequence: own})
            case "shift" | "divide":
                move = (lambda at: at + edit.argument) if edit.action == "shift" else (lambda at: at // 2)
                self.sequences[edit.sequence] = {move(at) if within(at) else at: t for at, t in own.items()}
            case "copy":
                own |= {at: token for at, token in self.sequences[edit.argument].items() if within(at)}
            case "save":
                self.saved[edit.sequence] = {name: dict(cells) for name, cells in self.sequences.items()}
            case "load" if everything:
                self.sequences = defaultdict(dict, self.saved[EVERY])
            case "load":
                self.sequences[edit.sequence] = dict(self.saved[edit.argument][edit.argument])
            case "confirm":
                assert max(own, default=-1) == edit.argument


@settings(max_examples=150)
@given(
    st.integers(4, 150),
    st.integers(1, 400),
    st.none() | st.integers(1, 9),
    st.booleans(),
    st.sampled_from([None, "shift", "rewind", "copy", "restore", "mixed"]) | st.just("traffic"),
    st.data(),
)
def test_each_sequence_is_scored_on_its_own_tokens(ctx_size, batch_size, step, ramp, op, data):
    more = {"cache_sequence": data.draw(st.integers(0, max(0, batch_size // ctx_size - 1)))}
    if op == "traffic":
        kinds = data.draw(st.just(EVENTS) | st.lists(st.sampled_from(EVENTS), min_size=1))
        more = {"traffic_seed": data.draw(st.integers(0, 999)), "traffic_events": ",".join(kinds)}
        more["kv_unified"] = data.draw(st.booleans())
    try:
        asked = Settings(ctx_size, batch_size, step=step, ramp=ramp and bool(step), cache_op=op, **more)
        chunks = data.draw(st.integers(1, asked.sequences))
        steps = script(asked, chunks, ~CacheCan(data.draw(st.integers(0, 7))))
    except (ValueError, Unsupported):
        assume(False)
    cache, scored = Cache(), []
    for each in steps:
        if isinstance(each, Edit):
            cache.edit(each)
            continue
        assert 0 < sum(len(span.tokens) for span in each) <= asked.call_size
        for span in each:
            assert span.sequence < asked.sequences + asked.spare_sequences and span.tokens.stop <= ctx_size
            cells = cache.sequences[span.sequence]
            for at in span.tokens:
                assert not cells or max(cells) + 1 == at + span.offset  # the engine demands it
                cells[at + span.offset] = (span.chunk, at, span.decoy)
                if at in span.scored(asked.first_scored):
                    assert cells == {n + span.offset: (span.chunk, n, False) for n in range(at + 1)}
                    assert op == "traffic" or not span.offset
                    scored.append((span.chunk, at))
    assert not isinstance(steps[-1], Edit)
    assert sorted(scored) == [(c, at) for c in range(chunks) for at in range(asked.first_scored, ctx_size)]


def test_the_default_suite_uses_each_call_of_the_memory_api_in_each_form():
    cases = [case.settings for case in load_suite("default").cases if case.settings.cache_op == "traffic"]
    edits = [step for each in cases for step in script(each, each.sequences) if isinstance(step, Edit)]
    used = {(each.action, each.sequence == EVERY, each.start > 0, each.stop != EVERY) for each in edits}
    assert used >= {
        *((action, False, *bounds) for action in ("drop", "shift") for bounds in ((0, 0), (1, 0), (1, 1))),
        *(("copy", False, *bounds) for bounds in ((0, 0), (1, 0), (0, 1))),
        *(("drop", True, 0, 0), ("keep", False, 0, 0), ("divide", False, 1, 0), ("confirm", False, 0, 0)),
    }
    assert {each.argument for each in edits if each.action == "clear"} == {0, 1}
    assert {(each.sequence == EVERY, each.form) for each in edits if each.action == "load"} == {
        *((False, form) for form in ("memory", "file", "device", "partial")),
        *((True, form) for form in ("memory", "file")),
    }


@pytest.mark.parametrize(("model", "flags"), [("gemma3", ["-kvu"]), ("qwen3.5", [])])
def test_traffic_agrees_with_plain_decoding(cli, model, flags):
    done = cli("refresh", f"generated://{model}{THIN}", *TRAFFIC, *flags)
    assert done.code == 0 and "plain" in {twin["twin"] for twin in done.case()["parity"]}


def test_a_cache_that_reports_other_positions_fails(cli, faulty, no_search):
    done = cli("check", f"generated://llama{THIN}", *TRAFFIC, "-kvu", "--engine", faulty, fault="keeps-all")
    assert done.code == 1 and "reports other positions" in done.out


def test_events_that_the_cache_cannot_do_are_an_error(cli):
    done = cli("score", f"generated://qwen3.5{THIN}", *TRAFFIC, "--traffic-events", "shift")
    assert done.code == 125 and "can do none of them" in done.out
