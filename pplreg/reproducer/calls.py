"""The case's very calls of llama.cpp's API, beside plain decoding. llama-perplexity cannot make them."""

from contextlib import closing, suppress

from pplreg.core.errors import PplregError
from pplreg.core.exhibit import Exhibit
from pplreg.core.runs import Role
from pplreg.core.steps import Edit
from pplreg.reproducer import programs
from pplreg.reproducer.scene import MODEL, Scene

_BEYOND_NOISE = 5
_UNKNOWN_BOUND = 10.0  # nats; only a crash or a NaN is beyond it


def exhibit(scene: Scene) -> Exhibit | None:
    request = scene.requests[0]
    tokens = request.tokens.ids[list(request.batches[0])]
    floors = [each.floor.nll for each in scene.record.parity if each.floor]
    with suppress(PplregError):
        # What a traffic does depends on what the cache can do, which the sound build tells safely.
        with closing(scene.trial.executor.process(scene.engine(scene.roles[-1]), request.job)) as worker:
            worker.open(request.job)
            steps = worker.call("script", len(tokens))
        return programs.exhibit(
            scene,
            request.job,
            "The same calls of llama.cpp's API, against plain decoding",
            "calls",
            _BEYOND_NOISE * max(floors) if floors else _UNKNOWN_BOUND,
            model=MODEL,
            tokens=tokens.tolist(),
            steps=[(isinstance(step, Edit), step) for step in steps],
            has=scene.engine(Role.TESTED).features,
        )
    return None
