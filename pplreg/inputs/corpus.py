"""The texts to score: WikiText-2, the sample, or any file."""

import hashlib
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import xxhash

from pplreg.core.case import FIXED, SAMPLE, WIKITEXT
from pplreg.core.errors import PplregError
from pplreg.store.files import cache_dir, made_once, read_text, shipped

WIKITEXT_SHA256 = "173c87a53759e0201f33e0ccf978e510c2042d7f2cb78229d9a50d79b9e7dd08"
MAX_CORPUS_BYTES = 256 << 20
_HUB_DATASET = "Salesforce/wikitext"


class CorpusUnreachable(PplregError):
    """The one failure that an offline corpus may stand in for."""


@dataclass(frozen=True)
class Corpus:
    name: str
    text: str

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.text.encode())


def _read(path: Path) -> str:
    return read_text(path, "the corpus", MAX_CORPUS_BYTES)


def _verified(path: Path, advice: str) -> str:
    text = _read(path)
    if (digest := hashlib.sha256(text.encode()).hexdigest()) != WIKITEXT_SHA256:
        raise PplregError(
            f"{path} is not WikiText-2's wiki.test.raw: its SHA-256 is {digest[:12]}..., "
            f"not {WIKITEXT_SHA256[:12]}.... {advice}"
        )
    return text


def _download(dataset: str, target: Path, patience: float) -> None:
    # In a process of its own, so that a dead network costs `patience` and not the client's retries.
    command = [sys.executable, "-P", str(Path(__file__).with_name("wikitext.py")), dataset, str(target)]
    advice = "Set PPLREG_WIKITEXT to a local wiki.test.raw."
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0) as process:
        try:
            assert process.stdout is not None
            process.stdout.readline()  # importing `datasets` takes seconds, and says nothing of the network
            said = process.communicate(timeout=patience)[0].decode(errors="replace")
        except subprocess.TimeoutExpired as error:
            raise CorpusUnreachable(f"WikiText-2 did not arrive within {patience:g} s. {advice}") from error
        finally:
            process.kill()
    if process.returncode:
        cause = said.strip().rstrip(".") or f"status {process.returncode}"
        raise CorpusUnreachable(f"WikiText-2 cannot be fetched ({cause}). {advice}")
    _verified(target, f"The data set {dataset} has changed. {advice}")


def _wikitext(patience: float) -> str:
    named = os.environ.get("PPLREG_WIKITEXT")
    local = Path(named).expanduser() if named else None
    if local and local.is_dir() and (local / "wiki.test.raw").exists():
        local /= "wiki.test.raw"
    if local and not local.is_dir():
        return _verified(local, "Point PPLREG_WIKITEXT at the real file; for another text, use -f.")
    cached = cache_dir("corpora") / "wiki.test.raw"
    if cached.exists():
        with suppress(PplregError):
            return _verified(cached, "")
        cached.unlink(missing_ok=True)
    try:
        made_once(cached, lambda target: _download(str(local or _HUB_DATASET), target, patience))
    except CorpusUnreachable as error:
        if local:
            raise PplregError(f"PPLREG_WIKITEXT names the folder {local}, but {error}") from error
        raise
    return _read(cached)


def load_corpus(name: str, patience: float = 300) -> Corpus:
    if name == WIKITEXT:
        text = _wikitext(patience)
    elif name in (SAMPLE, FIXED):
        text = _read(shipped("data") / "sample.txt")
    else:
        text = _read(Path(name).expanduser())
        is_wikitext = hashlib.sha256(text.encode()).hexdigest() == WIKITEXT_SHA256
        name = WIKITEXT if is_wikitext else f"file-{Path(name).stem}"
    return Corpus(name, text.removesuffix("\n"))
