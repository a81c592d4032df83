"""Models on the Hugging Face hub: hf://owner/repo[@revision][/file.gguf or :QUANT]."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

from pplreg.core.errors import PplregError, UsageError
from pplreg.inputs.identity import shard_names

# As on the hub, two kinds of ref keep their slashes; any other slash in a revision is written %2F.
REVISION = r"refs/(?:pr/\d+|convert/\w+)(?=/|$)|[\w.%-]+"
_ADDRESS = re.compile(rf"hf://([\w.-]+/[\w.-]+)(?:@({REVISION}))?(?:/(.+\.gguf)|:([\w.-]+))?/?")
_SAFETENSORS_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model*.safetensors"]


@dataclass(frozen=True)
class HubAddress:
    repo: str
    revision: str | None
    file: str | None
    quant: str | None = None  # the weight type that the file's name ends in

    @staticmethod
    def parse(text: str) -> "HubAddress":
        found = _ADDRESS.fullmatch(text)
        if not found:
            raise UsageError(f"{text} is no hub address. Write hf://owner/repo[@revision][/file.gguf].")
        return HubAddress(found[1], found[2] and unquote(found[2]), found[3], found[4])

    @property
    def pinned(self) -> bool:
        return bool(re.fullmatch(r"[0-9a-f]{40}", self.revision or ""))


@contextmanager
def _explained(address: HubAddress) -> Iterator[None]:
    from huggingface_hub.utils import disable_progress_bars, logging  # type: ignore[attr-defined]

    disable_progress_bars()
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        yield
    except Exception as error:  # the hub's client raises those of its HTTP library too
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise PplregError(
            f"cannot fetch {address.repo} from the Hugging Face hub: {cause.rstrip('.')}. Check the name, "
            "the revision and the network (a gated model needs HF_TOKEN), or name a local file."
        ) from error


def fetch_gguf(address: HubAddress) -> Path:
    from huggingface_hub import hf_hub_download

    assert address.file is not None
    with _explained(address):
        paths = [
            hf_hub_download(address.repo, n, revision=address.revision) for n in shard_names(address.file)
        ]
    return Path(paths[0])


def fetch_quant(address: HubAddress) -> Path:
    """As llama.cpp's -hf chooses: by the name's end, in any case, and never a projector."""
    from huggingface_hub import snapshot_download

    either_case = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in str(address.quant))
    patterns = [f"*[-._/]{either_case}{end}.gguf" for end in ("", "-?????-of-?????")]
    with _explained(address):
        folder = Path(
            snapshot_download(
                address.repo, revision=address.revision, allow_patterns=patterns, ignore_patterns="*mmproj*"
            )
        )
    files = (path for path in folder.rglob("*.gguf") if "mmproj" not in path.name)
    found = [path for path in files if any(fnmatchcase(path.as_posix(), each) for each in patterns)]
    if not found:
        raise PplregError(
            f"{address.repo} has no GGUF file of the type {address.quant}. Name another after the colon, "
            "or write hf://owner/repo/file.gguf."
        )
    return min(found, key=lambda path: (len(path.name), path))


def fetch_safetensors(address: HubAddress) -> Path:
    from huggingface_hub import snapshot_download

    with _explained(address):
        return Path(
            snapshot_download(address.repo, revision=address.revision, allow_patterns=_SAFETENSORS_FILES)
        )
