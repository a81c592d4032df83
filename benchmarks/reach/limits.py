"""What the zoo's cases must not combine, and what older engines cannot run."""

from benchmarks.reach.known_faults import Keys

# Labels that do not go together, as the pinned engine refuses them.
REFUSED = (
    {"phi2", "q8_0"},
    {"rewind", "rwkv7"},
    {"shift", "deepseek4"},
    {"shift", "qwen3.5"},
    {"latent", "kq8", "nofa"},
)
# Older engines know these architectures, but refuse the models, abort on them or compute something else.
_TOO_NEW = ({"bonsai"}, {"nemotron-h"}, {"mamba2"}, {"sqrt-softplus"})
_IN_9222 = {"known": "build 9222 gets this cache operation wrong", "known_engines": ["3c585b3*"]}
_WRONG_IN_9222 = ({"rewind", "qwen3.5"}, {"shift", "llama4"})


def for_older_engines(labels: set[str]) -> Keys:
    if any(some <= labels for some in _TOO_NEW):
        return {"needs_architecture": "deepseek41"}
    if "shift-latent-q8_0" in labels:
        return _IN_9222 | {"known_as": "crashed"}
    return _IN_9222 if any(some <= labels for some in _WRONG_IN_9222) else {}
