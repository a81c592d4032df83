"""From a model's name to a GGUF file: fetched, converted or generated, and quantized, each only once."""

import re
import shutil
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pplreg.core.case import GENERATED, GENERATED_ADAPTER
from pplreg.core.errors import OutOfMemory, PplregError
from pplreg.core.models import NEED_IMPORTANCES, Model, ModelFacts, Quantizing
from pplreg.core.progress import Progress
from pplreg.inputs import hub, imatrix
from pplreg.inputs.gguf_header import Header, read_header
from pplreg.inputs.identity import model_facts, remembered_facts, shard_paths
from pplreg.inputs.zoo.recipe import Recipe, recipe_of
from pplreg.store.files import cache_dir, cache_root, key_of, made_once, stamp
from pplreg.store.seals import made_and_sealed

_CACHE_VERSION = 1  # raise it when conversion, generation or the pinned quantizer gives other bytes
_MOST_GENERATING = 4  # each holds its whole model in memory

Quantizer = Callable[[Quantizing], None]


@dataclass(frozen=True)
class _ToMake:
    """A float32 model that pplreg generates or converts."""

    entry: Path
    make: Callable[[Path], object]


def is_local(name: str) -> bool:
    return not name.startswith(("hf://", GENERATED))


def validate_name(name: str) -> None:
    if name.startswith("hf://"):
        hub.HubAddress.parse(name)
    elif name.startswith(GENERATED):
        recipe_of(name.removeprefix(GENERATED))


def short_name(name: str) -> str:
    last = re.sub(rf"@({hub.REVISION})$|(-\d{{5}}-of-\d{{5}})?\.gguf$", "", name.rstrip("/")).rsplit("/", 1)[
        -1
    ]
    return re.sub(r"[^\w.-]+", "-", last).strip("-.")[:60] or "model"


def headers_of(model: Model) -> list[Header]:
    return [read_header(path) for path in shard_paths(model.path)]


def _existing(name: str, what: str) -> Path:
    if not (path := Path(name).expanduser().absolute()).is_file():
        raise PplregError(f"{what} {name} does not exist. Check the path.")
    return path


class ModelStore:
    """Safe from any thread."""

    def __init__(
        self,
        quantizer: Quantizer,
        progress: Progress,
        free_memory: Callable[[], int],
        folder: Path | None = None,
    ) -> None:
        """What it makes is kept in the cache, unless another `folder` is named."""
        self._quantizer, self._progress, self._free_memory = quantizer, progress, free_memory
        self._folder, self._scratch = folder, cache_root() / "scratch" / uuid.uuid4().hex
        self._passing: dict[str, Path] = {}
        self._generating = threading.Semaphore(_MOST_GENERATING)

    def get(
        self, name: str, quantize: str | None, importances: str | None = None, lora: str | None = None
    ) -> Model:
        validate_name(name)
        recipe = recipe_of(name.removeprefix(GENERATED)) if name.startswith(GENERATED) else None
        source = self._generated(name, recipe) if recipe else self._source(name)
        path, facts, file = self._file(name, source, keep=quantize in (None, "F32") or bool(self._folder))
        if recipe:
            pure = not recipe.parameters["usual_mix"]  # such a model is mostly there to test one type
            model = Model(path, facts, None, True, recipe.heavy_tails, recipe.has_routes, pure)
        else:
            model = Model(path, facts, None, False, heavy_tails=facts.experts > 0)
        model = replace(model, adapter=self._adapter(model, lora, file)) if lora else model
        return self.quantized(model, quantize, short_name(name), importances, file) if quantize else model

    def quantized(
        self,
        source: Model,
        file_type: str,
        label: str = "model",
        importances: str | None = None,
        make_source: Callable[[], object] = lambda: None,
    ) -> Model:
        if file_type == "F32" and set(source.facts.tensor_types) <= {"f32", "i32"}:
            return source
        file = _existing(importances, "the importance matrix") if importances else None

        def quantize(target: Path) -> None:
            (self._progress.tick if source.generated else self._progress.step)(
                f"making {label} in {file_type}"
            )
            make_source()
            guide = imatrix.read(file) if file else {}
            if file_type in NEED_IMPORTANCES and not file:
                guide = imatrix.generated(headers_of(source))
            pure, exact = source.pure, source.exact_embedding
            self._quantizer(Quantizing(source.path, target, file_type, pure, exact, guide))

        key = (source.facts.weights, source.pure, *([stamp([file])] if file else []))
        path = made_and_sealed(self._entry(file_type, *key), quantize)
        return replace(source, path=path, facts=model_facts(path), quantized_from=source.facts.weights)

    def _adapter(self, model: Model, name: str, make_model: Callable[[], object]) -> Model:
        def make(target: Path) -> None:
            from pplreg.inputs.zoo.generate import generate_adapter

            make_model()
            generate_adapter(headers_of(model), target)

        if name == GENERATED_ADAPTER:
            path = made_and_sealed(self._entry("adapter", model.facts.weights), make)
        else:
            path = _existing(name, "the adapter")
        return Model(path, model_facts(path), None, generated=name == GENERATED_ADAPTER, heavy_tails=False)

    def _generate(self, recipe: Recipe, target: Path) -> None:
        from pplreg.inputs.zoo.generate import generate

        with self._generating:
            try:
                generate(recipe, target, free_bytes=self._free_memory())
            except MemoryError as error:
                raise OutOfMemory(
                    "memory ran out while this model was generated. Make it smaller."
                ) from error

    def _generated(self, name: str, recipe: Recipe) -> _ToMake:
        entry = self._entry(short_name(name), replace(recipe, about=""))
        return _ToMake(entry, partial(self._generate, recipe))

    def _file(
        self, name: str, source: Path | _ToMake, keep: bool
    ) -> tuple[Path, ModelFacts, Callable[[], Path]]:
        """With the way to have it. One that is only quantized is made if that needs it, and is not kept."""
        if isinstance(source, Path):
            return source, model_facts(source), lambda: source
        path = source.entry if keep else self._scratch / source.entry.name
        if not keep:
            self._passing[name] = path

        def file() -> Path:
            path.parent.mkdir(parents=True, exist_ok=True)
            return (made_and_sealed if keep else made_once)(path, source.make)

        return path, model_facts(file()) if keep else remembered_facts(path.stem, lambda: [file()]), file

    def release(self, name: str) -> None:
        """No further case will quantize this model."""
        if path := self._passing.pop(name, None):
            path.unlink(missing_ok=True)

    def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _entry(self, label: str, *key: object) -> Path:
        return (self._folder or cache_dir("models")) / f"{label}-{key_of(_CACHE_VERSION, *key)}.gguf"

    def _converted(self, label: str, key: object, folder: Callable[[], Path]) -> _ToMake:
        def make(target: Path) -> None:
            from pplreg.inputs.convert import convert

            self._progress.step(f"fetching and converting {label}")
            convert(folder(), target)

        return _ToMake(self._entry(label, key), make)

    def _source(self, name: str) -> Path | _ToMake:
        label = short_name(name)
        if is_local(name):
            path = Path(name).expanduser().absolute()
            if not path.exists():
                raise PplregError(
                    f"the model {name} does not exist. Check the path, or write hf://owner/repo."
                )
            if not path.is_dir():
                return shard_paths(path)[0]
            return self._converted(
                label, stamp(sorted(p for p in path.iterdir() if p.is_file())), lambda: path
            )
        address = hub.HubAddress.parse(name)
        if address.file:
            return hub.fetch_gguf(address)
        if address.quant:
            return hub.fetch_quant(address)
        if address.pinned:  # needs no network once it is converted
            return self._converted(
                label, [address.repo, address.revision], lambda: hub.fetch_safetensors(address)
            )
        folder = hub.fetch_safetensors(address)
        return self._converted(label, [address.repo, folder.name], lambda: folder)
