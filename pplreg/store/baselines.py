"""Accepted traces on disk: <folder>/<platform>/<corpus>/<case>.json, and arrays named by their content.

Those of the fixed corpus are many and small, so they share one file.
"""

import base64
import glob
import re
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Self

import xxhash
from pydantic import Field, model_validator

from pplreg.core import trace_codec
from pplreg.core.audit import KnownRounding
from pplreg.core.baseline import Baseline, Reference
from pplreg.core.case import FIXED
from pplreg.core.errors import PplregError
from pplreg.core.outcomes import Outcome, hides_the_case
from pplreg.core.records import Identity, NoiseFloor, Provenance, Record, Setup, later
from pplreg.core.result import FORMAT
from pplreg.store import documents, migration, pack
from pplreg.store.documents import Corrupt, FormatTooNew
from pplreg.store.files import key_of, locked_folder, read_text, write_together

_PACK = "cases.jsonl"
_MAX_JSON_BYTES, _MAX_ARRAY_BYTES = 16 << 20, 1 << 30
_REMEDY = "Restore it from version control, or record it again with `pplreg refresh`."


class OutcomesFile(Record):
    """All that is kept of a case whose own run gave no logits to trust."""

    format: int = FORMAT
    case: str
    corpus: str
    identity: Identity
    provenance: Setup
    outcomes: list[Outcome]

    @model_validator(mode="after")
    def _has_logits_unless_it_failed(self) -> Self:
        if not self.outcomes or isinstance(self, BaselineFile) == hides_the_case(self.outcomes):
            raise ValueError("its outcomes do not fit its arrays")
        return self


class BaselineFile(OutcomesFile):
    provenance: Provenance
    ppl: float
    chunk_ppl: list[float]
    floor: NoiseFloor
    arrays: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
    roundings: dict[str, KnownRounding] | None = later()


class PackedBaseline(BaselineFile):
    trace: str  # the arrays, packed with zlib, in base64


def size_budget(corpus: str) -> int:
    """In bytes, for one platform."""
    return 3_000_000 if corpus == FIXED else 1_000_000


def file_name(text: str) -> str:
    """One safe path component for any text; a hash keeps apart those that had to be changed."""
    safe = re.sub(r"[^A-Za-z0-9_=+.-]+", "-", text).strip("-.")[:100]
    return text if safe == text and text else f"{safe or 'x'}-{key_of(text)[:8]}"


def _arrays_path(path: Path, digest: str) -> Path:
    return path.with_name(f"{path.stem}.{digest}.safetensors")


def _arrays_of(stored: BaselineFile, path: Path) -> bytes:
    if isinstance(stored, PackedBaseline):
        return zlib.decompressobj().decompress(base64.b64decode(stored.trace), _MAX_ARRAY_BYTES)
    if path.stat().st_size > _MAX_ARRAY_BYTES:
        raise ValueError("it is over 1 GiB")
    if (data := path.read_bytes()).startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
    return data


def _stored(path: Path, corpus: str, case: str) -> tuple[OutcomesFile, str] | None:
    """With the words that name it in an error."""
    if corpus == FIXED and (line := pack.line_of(path, case, _REMEDY)):
        text, what = line.text, f"the baseline of {case} in line {line.number} of {path}"
    elif corpus != FIXED and path.exists():
        text, what = read_text(path, "the baseline", _MAX_JSON_BYTES), f"the baseline {path}"
    else:
        return None
    whole: type[OutcomesFile] = PackedBaseline if corpus == FIXED else BaselineFile
    stored = documents.parse(
        text, what, _REMEDY, migration.baseline, lambda keys: whole if "ppl" in keys else OutcomesFile
    )
    return stored, what


def _baseline(stored: BaselineFile, path: Path, what: str) -> Baseline:
    packed = isinstance(stored, PackedBaseline)
    arrays = path if packed else _arrays_path(path, stored.arrays)
    try:
        if xxhash.xxh3_64_hexdigest(data := _arrays_of(stored, arrays)) != stored.arrays:
            raise ValueError("its content does not match the hash in its name")
        trace = trace_codec.decode(data)
        if trace.first_nonfinite() or abs(trace.ppl / stored.ppl - 1) > 1e-5:
            raise ValueError(f"its perplexity is {trace.ppl:.4f}, but {path.name} says {stored.ppl}")
    except (OSError, ValueError, ZeroDivisionError, zlib.error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise Corrupt(what if packed else f"the baseline {arrays}", cause, _REMEDY) from error
    return Baseline(stored.provenance, stored.floor, trace, roundings=stored.roundings)


def _file_of(reference: Reference) -> tuple[OutcomesFile, bytes]:
    """With its arrays, if they go in a file of their own."""
    names = ("case", "corpus", "identity", "outcomes")
    head = {name: getattr(reference, name) for name in names}
    if not (baseline := reference.baseline):
        return OutcomesFile(**head, provenance=reference.setup), b""
    assert baseline.floor is not None
    data = trace_codec.encode(baseline.trace, for_baseline=True)
    stored = BaselineFile(
        **head,
        provenance=baseline.provenance,
        ppl=round(baseline.trace.ppl, 6),
        chunk_ppl=[round(ppl, 6) for ppl in baseline.trace.chunk_ppl],
        floor=baseline.floor,
        arrays=xxhash.xxh3_64_hexdigest(data),
        roundings=None if baseline.roundings is None else dict(baseline.roundings),
    )
    if reference.corpus != FIXED:
        return stored, data
    return PackedBaseline(**dict(stored), trace=base64.b64encode(zlib.compress(data, 9)).decode()), b""


class BaselineStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def folder(self, platform: str, corpus: str) -> Path:
        return self.root / file_name(platform) / file_name(corpus)

    def path(self, platform: str, corpus: str, case: str) -> Path:
        return self.folder(platform, corpus) / (_PACK if corpus == FIXED else f"{file_name(case)}.json")

    def platforms(self, corpus: str | None = None) -> list[str]:
        """Those that have baselines for the corpus, or for any."""
        paths = self.root.glob(f"*/{file_name(corpus) if corpus else '*'}/*.json*")
        return sorted({path.parts[-3] for path in paths})

    def count(self, platform: str, corpus: str) -> int:
        folder = self.folder(platform, corpus)
        return len(list(folder.glob("*.json"))) + len(pack.read(folder / _PACK).lines)

    def others(self, platform: str, corpus: str, cases: Collection[str]) -> list[str]:
        """The names of the baselines here that are of none of these cases."""
        folder = self.folder(platform, corpus)
        files = {path.stem for path in folder.glob("*.json")} - set(map(file_name, cases))
        return sorted(files | (set(pack.read(folder / _PACK).lines) - set(cases)))

    def load(self, platform: str, corpus: str, case: str) -> Reference | None:
        path = self.path(platform, corpus, case)
        if not (found := _stored(path, corpus, case)):
            return None
        stored, what = found
        baseline = _baseline(stored, path, what) if isinstance(stored, BaselineFile) else None
        return Reference(
            stored.case, stored.corpus, stored.identity, stored.provenance, stored.outcomes, baseline
        )

    def replaceable(self, platform: str, corpus: str, case: str) -> Reference | None:
        """A corrupt baseline may be replaced; a newer pplreg's may not."""
        try:
            return self.load(platform, corpus, case)
        except FormatTooNew:
            raise
        except PplregError:
            return None

    def damage(self, platform: str, corpus: str, case: str) -> str | None:
        try:
            self.load(platform, corpus, case)
        except PplregError as error:
            return error.damage if isinstance(error, Corrupt) else str(error)
        return None

    def save(self, references: Sequence[Reference]) -> None:
        """New arrays go in beside the old, then each JSON file is switched by a rename."""
        arrays: dict[Path, bytes] = {}
        texts: dict[Path, bytes] = {}
        packs: dict[Path, dict[str, str]] = {}
        for each in references:
            path, (stored, data) = self.path(each.setup.platform, each.corpus, each.case), _file_of(each)
            if each.corpus == FIXED:
                packs.setdefault(path, {})[each.case] = stored.model_dump_json()
                continue
            texts[path] = f"{stored.model_dump_json(indent=1)}\n".encode()
            if isinstance(stored, BaselineFile):
                arrays[_arrays_path(path, stored.arrays)] = data
        if not references:
            return
        with locked_folder(self.root):
            write_together(arrays | texts | {path: pack.updated(path, new) for path, new in packs.items()})
            for path in texts:
                stem = glob.escape(path.stem)
                for pattern in (f"{stem}.{'[0-9a-f]' * 16}.safetensors", f".{stem}.*.partial"):
                    for leftover in set(path.parent.glob(pattern)) - set(arrays):
                        leftover.unlink()
