"""Shows what the cache holds, and cleans it up."""

from collections.abc import Iterator

from pplreg.core.errors import UsageError
from pplreg.report.changed_code import counted
from pplreg.store import cache as store
from pplreg.store.files import cache_root


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def summary(entries: list[store.Entry], most_bytes: float) -> str:
    used = _size(sum(entry.size for entry in entries))
    return f"{cache_root()} holds {used} that can be made again, and its limit is {_size(most_bytes)}"


def cache(prune: bool, gigabytes: str | None) -> Iterator[str]:
    if gigabytes is not None and not prune:
        raise UsageError("--limit goes with --prune. To set it for every run, use PPLREG_CACHE_LIMIT.")
    most_bytes = store.limit(gigabytes)
    if prune:
        gone = store.prune(most_bytes)
        yield f"deleted {counted(len(gone), 'item')}, which frees {_size(sum(entry.size for entry in gone))}"
    yield summary(entries := list(store.entries()), most_bytes)
    for kind, about in store.KINDS.items():
        if own := [entry.size for entry in entries if entry.kind == kind]:
            yield f"  {kind:12}{_size(sum(own)):>9}{counted(len(own), 'item'):>13}  {about}"
    others = (path for path in sorted(cache_root().glob("*")) if path.name not in (*store.KINDS, "runs"))
    if kept := [f"{path.name} ({_size(store.size_of(path))})" for path in others]:
        yield f"never pruned: {', '.join(kept)}"
