"""From a model's name to a GGUF file: fetched, converted or generated, and quantized, each only once."""

import re
from collections.abc import Callable
from pathlib import Path

from pplreg.core.errors import PplregError, UsageError, suggest
from pplreg.core.models import Model
from pplreg.inputs import hub
from pplreg.inputs.generated import RECIPES, generate
from pplreg.inputs.identity import model_facts, shard_names
from pplreg.store.files import cache_dir, key_of, made_once, stamp

GENERATED = "generated://"
_CACHE_VERSION = 1  # raise it when conversion, generation or the pinned quantizer gives other bytes

Quantizer = Callable[[Path, Path, str, bool], None]


def is_local(name: str) -> bool:
    return not name.startswith(("hf://", GENERATED))


def validate_name(name: str) -> None:
    if name.startswith("hf://"):
        hub.HubAddress.parse(name)
    elif name.startswith(GENERATED) and (recipe := name.removeprefix(GENERATED)) not in RECIPES:
        raise UsageError(f"there is no generated model {recipe!r}; {suggest(recipe, RECIPES)}")


def short_name(name: str) -> str:
    last = re.sub(r"@[\w.-]+$|(-\d{5}-of-\d{5})?\.gguf$", "", name.rstrip("/")).rsplit("/", 1)[-1]
    return re.sub(r"[^\w.-]+", "-", last).strip("-.")[:60] or "model"


class ModelStore:
    def __init__(self, quantizer: Quantizer, say: Callable[[str], None]) -> None:
        self._quantizer, self._say = quantizer, say

    def get(self, name: str, quantize: str | None) -> Model:
        source = self._source(name)
        model = Model(source, model_facts(source), None, name.startswith(GENERATED))
        return self.quantized(model, quantize, short_name(name)) if quantize else model

    def quantized(self, source: Model, file_type: str, label: str = "model") -> Model:
        if file_type == "F32" and set(source.facts.tensor_types) == {"f32"}:
            return source

        def quantize(target: Path) -> None:
            self._say(f"making {label} in {file_type}")
            # A generated model is there to test one type, so all its matrices get that type.
            self._quantizer(source.path, target, file_type, source.generated)

        path = made_once(self._entry(file_type, source.facts.weights, source.generated), quantize)
        return Model(path, model_facts(path), source.facts.weights, source.generated)

    def _entry(self, label: str, *key: object) -> Path:
        return cache_dir("models") / f"{label}-{key_of(_CACHE_VERSION, *key)}.gguf"

    def _converted(self, label: str, key: object, folder: Callable[[], Path]) -> Path:
        def make(target: Path) -> None:
            from pplreg.inputs.convert import convert

            self._say(f"fetching and converting {label}")
            convert(folder(), target)

        return made_once(self._entry(label, key), make)

    def _source(self, name: str) -> Path:
        validate_name(name)
        label = short_name(name)
        if name.startswith(GENERATED):
            recipe = RECIPES[name.removeprefix(GENERATED)]
            return made_once(self._entry(label, recipe), lambda target: generate(recipe, target))
        if is_local(name):
            path = Path(name).expanduser().absolute()
            if not path.exists():
                raise PplregError(
                    f"the model {name} does not exist. Check the path, or write hf://owner/repo."
                )
            if not path.is_dir():
                return path.with_name(shard_names(path.name)[0])
            return self._converted(
                label, stamp(sorted(p for p in path.iterdir() if p.is_file())), lambda: path
            )
        address = hub.HubAddress.parse(name)
        if address.file:
            return hub.fetch_gguf(address)
        if address.pinned:  # needs no network once it is converted
            return self._converted(
                label, [address.repo, address.revision], lambda: hub.fetch_safetensors(address)
            )
        folder = hub.fetch_safetensors(address)
        return self._converted(label, [address.repo, folder.name], lambda: folder)
