"""The cache of runs, for engines that are not under test."""

from contextlib import suppress
from pathlib import Path

from pydantic import ConfigDict

from pplreg.core import trace_codec
from pplreg.core.audit import Audit
from pplreg.core.records import Record
from pplreg.core.runs import Run, RunInfo, Usage
from pplreg.store.files import cache_root, mark_as_used, write_together


class _KeptRun(Record):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    trace: bytes
    info: RunInfo
    usage: Usage
    repacked: bool = False


class _KeptAudit(Record):
    audit: Audit


def _path(key: str) -> Path:
    return cache_root() / "references" / f"run-1-{key}.json"


def _read(key: str) -> bytes:
    mark_as_used(_path(key))
    return _path(key).read_bytes()


def load(key: str) -> Run | None:
    """A damaged entry counts as none."""
    try:
        kept = _KeptRun.model_validate_json(_read(key))
        return Run(trace_codec.decode(kept.trace, likely=True), kept.info, kept.usage, None, kept.repacked)
    except (OSError, ValueError):
        return None


def save(key: str, run: Run) -> None:
    kept = _KeptRun(
        trace=trace_codec.encode(run.trace), info=run.info, usage=run.usage, repacked=run.repacked
    )
    write_together({_path(key): kept.model_dump_json().encode()})


def load_audit(key: str) -> Audit | None:
    try:
        return _KeptAudit.model_validate_json(_read(key)).audit
    except (OSError, ValueError):
        return None


def save_audit(key: str, audit: Audit) -> None:
    write_together({_path(key): _KeptAudit(audit=audit).model_dump_json().encode()})


def discard(key: str) -> None:
    with suppress(OSError):
        _path(key).unlink()
