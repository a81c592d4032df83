"""The case's very calls of llama.cpp's API; llama-perplexity cannot make them."""

from collections.abc import Iterator
from contextlib import closing, suppress

import numpy as np

from pplreg.core.errors import PplregError
from pplreg.core.exhibit import Exhibit
from pplreg.core.runs import Role
from pplreg.core.steps import Edit
from pplreg.reproducer import programs
from pplreg.reproducer.scene import MODEL, Scene

_BEYOND_NOISE = 5
_UNKNOWN_BOUND = 10.0  # nats; only a crash or a NaN is beyond it


def _yardsticks(scene: Scene) -> Iterator[tuple[str, list[float] | None]]:
    """Plain decoding is of no use where it shares the fault, or both builds have one."""
    settings, against = scene.trial.prepared.case.settings, scene.trial.against
    if settings != settings.whole_chunk() or settings.sequences > 1:
        yield "plain decoding", None
    if against and against.is_finite:
        nll = against.run.trace.nll[list(scene.requests[0].batches[0])]
        yield "the sound build's figures", np.pad(-nll, ((0, 0), (settings.first_scored, 1))).ravel().tolist()


def exhibit(scene: Scene) -> Exhibit | None:
    request, record = scene.requests[0], scene.record
    tokens = request.tokens.ids[list(request.batches[0])]
    floors = [each.nll for each in (record.baseline_floor, *(twin.floor for twin in record.parity)) if each]
    with suppress(PplregError):
        # What a traffic does depends on what the cache can do, which the sound build tells safely.
        with closing(scene.trial.executor.process(scene.engine(scene.roles[-1]), request.job)) as worker:
            worker.open(request.job)
            steps = worker.call("script", len(tokens))
        for name, expected in _yardsticks(scene):
            if found := programs.exhibit(
                scene,
                request.job,
                f"The same calls of llama.cpp's API, against {name}",
                "calls",
                _BEYOND_NOISE * max(floors) if floors else _UNKNOWN_BOUND,
                model=MODEL,
                tokens=tokens.tolist(),
                steps=[(isinstance(step, Edit), step) for step in steps],
                has=scene.engine(Role.TESTED).features,
                expected=expected and [f"{each:.7g}" for each in expected],
            ):
                return found
    return None
