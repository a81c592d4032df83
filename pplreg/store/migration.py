"""Brings a baseline or a result of format 1 to the present format. No other code knows the old one."""

from typing import Any

Document = dict[str, Any]

# The engine that was bundled then, and the hash of the same source's build that made the H100's baselines.
_PINNED_COMMIT, _PINNED_ON_CUDA, _PINNED_GGML = "f5e6915", "1174779b55480f39", "1.0.0"
_UNFINISHED_TWIN = ("this happened in the case's twin", "the same case with", "no noise floor can be")
_TWINS = ("whole-chunk", "flash-attn", "plain", "alone", "repack", "fusion", "graphs", "threads")
_RECORDABLE = ("identical", "equivalent", "regressed", "incomparable")


def _outcomes_of_an_accepted_run() -> list[Document]:
    """Its twins had not failed, or been left out. Only a known fault of the host could excuse the CPU's."""
    return [
        *({"check": check, "state": "sound"} for check in ("run", "rerun", "ops", "floor")),
        *({"check": "twin", "subject": kind, "state": "not-measured"} for kind in _TWINS),
    ]


def _date_the_engine(engine: Document) -> None:
    if str(engine.get("commit")).startswith(_PINNED_COMMIT) or engine.get("libraries") == _PINNED_ON_CUDA:
        engine["ggml"] = _PINNED_GGML


def baseline(document: Document) -> None:
    _date_the_engine(document["provenance"]["engine"])
    document["outcomes"] = _outcomes_of_an_accepted_run()


def _was_acceptable(case: Document) -> bool:
    """The earliest results tell it only by their figures and their words."""
    measures = (each for twin in case.get("parity", ()) for each in twin["comparison"]["measures"])
    return (
        case.get("verdict") in _RECORDABLE
        and not any(abs(each["value"]) > each["limit"] for each in measures)
        and not any(line.startswith(_UNFINISHED_TWIN) for line in case.get("evidence", ()))
    )


def result(document: Document) -> None:
    cases = [case for case in document.get("cases", ()) if case.get("corpus")]
    mixes_corpora = len({case["corpus"] for case in cases}) > 1
    for case in document.get("cases", ()):
        if case.get("provenance"):
            _date_the_engine(case["provenance"]["engine"])
        if case.get("floor") and case.setdefault("acceptable", _was_acceptable(case)):
            case["outcomes"] = _outcomes_of_an_accepted_run()
    for case in cases:  # the earliest do not say which corpus the suite named, unless they mix several
        case.setdefault("corpus_source", {"declared": case["corpus"] if mixes_corpora else "", "digest": ""})
