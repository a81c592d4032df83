"""Suites: the TOML files that list cases."""

import fnmatch
import itertools
import json
import math
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pplreg.core.case import FIXED, GENERATED_ADAPTER, SAMPLE, SETTING_KEYS, WIKITEXT, Case
from pplreg.core.errors import UsageError, suggest
from pplreg.core.records import Tolerance, first_problem
from pplreg.core.settings import Settings
from pplreg.inputs import models
from pplreg.store.files import read_text, shipped

FORMAT = 1
BUILT_IN = ("default", "full")
MAX_CASES = 2000
MAX_SUITE_BYTES = 1 << 20
Table = dict[str, Any]
_CORPORA = (WIKITEXT, SAMPLE, FIXED)
# The keys that take a path, each with the names that are none.
_PATH_KEYS = {"corpus": _CORPORA, "offline_corpus": _CORPORA, "imatrix": (), "lora": (GENERATED_ADAPTER,)}
_CASE_KEYS = (set(Case.model_fields) - {"settings"}) | set(SETTING_KEYS)


@dataclass(frozen=True)
class Suite:
    name: str
    cases: tuple[Case, ...]
    built_in: bool = False
    from_file: bool = False  # and not from one model on the command line

    def _matching(self, flag: str, pattern: str) -> list[Case]:
        """A pattern is a whole id, else a glob, else a part of an id."""
        if whole := [case for case in self.cases if case.id == pattern]:
            return whole
        is_glob = re.search(r"[*?\[]", pattern)
        # One case of `full` can be named without its suite.
        if (
            self.built_in
            and not is_glob
            and (whole := [c for c in load_suite("full").cases if c.id == pattern])
        ):
            return whole
        glob = pattern.lower() if is_glob else f"*{pattern.lower()}*"
        if not (matches := [case for case in self.cases if fnmatch.fnmatchcase(case.id.lower(), glob)]):
            ids = [case.id for case in self.cases]
            advice = suggest(pattern, ids, listed_by="pplreg list")
            raise UsageError(f"{flag} {pattern} matches no case of {self.name}; {advice}")
        return matches

    def select(
        self, patterns: Sequence[str] = (), shard: tuple[int, int] | None = None, skip: Sequence[str] = ()
    ) -> list[Case]:
        chosen = {case.id: case for pattern in patterns for case in self._matching("-k", pattern)}
        left_out = {case.id for pattern in skip for case in self._matching("--skip", pattern)}
        known = {case.id: case for case in self.cases} | chosen
        cases = [known[name] for name in known if (name in chosen or not patterns) and name not in left_out]
        if not cases:
            raise UsageError("--skip leaves no case to run. Skip fewer.")
        if shard and shard[1] > len(cases):
            raise UsageError(f"{len(cases)} cases cannot fill {shard[1]} shards. Use fewer.")
        return cases[shard[0] - 1 :: shard[1]] if shard else cases


def _refuse_unknown(table: Table, known: set[str], where: str) -> None:
    for key in table:
        if key not in known:
            raise UsageError(f"{where}: unknown key {key!r}; {suggest(key, known)}")


def _table(parent: Table, key: str, where: str) -> Table:
    if not isinstance(table := parent.get(key, {}), dict):
        raise UsageError(f"{where}: {key} must be a table, as in {key} = {{ name = value }}")
    return table


def make_case(values: Table, where: str) -> Case:
    """A case from flat keys, as a suite file or the command line gives them."""
    _refuse_unknown(values, _CASE_KEYS, where)
    _refuse_unknown(_table(values, "tolerance", where), set(Tolerance.model_fields), f"{where}: tolerance")
    settings = {
        key: value.strip().lower()
        if isinstance(value, str) and key not in ("override_tensor", "override_kv")
        else value
        for key, value in values.items()
        if key in SETTING_KEYS
    }
    if isinstance(settings.get("flash_attn"), bool):
        settings["flash_attn"] = "on" if settings["flash_attn"] else "off"
    if settings.get("gpu_layers") in ("all", "auto"):
        settings["gpu_layers"] = -1
    for key, value in settings.items():
        if isinstance(value, bool) and not isinstance(getattr(Settings, key), bool):
            raise UsageError(f"{where}: {key} cannot be {str(value).lower()}")
    rest = {key: value for key, value in values.items() if key not in SETTING_KEYS}
    rest["env"] = {name: str(value) for name, value in _table(values, "env", where).items()}
    try:
        case = Case.model_validate({**rest, "settings": settings})
        models.validate_name(case.model)
    except ValidationError as error:
        raise UsageError(f"{where}: {first_problem(error).replace('settings.', '')}") from error
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from error
    return case


def _expand(entry: Table, where: str) -> Iterator[Table]:
    """One table for each combination of the matrix, with its values put into the id."""
    matrix = _table(entry, "matrix", where)
    _refuse_unknown(matrix, _CASE_KEYS - {"id", "env", "tolerance", "formerly"}, f"{where}: matrix")
    for key, options in matrix.items():
        if not isinstance(options, list) or not options:
            raise UsageError(f"{where}: matrix.{key} must be a list with at least one value")
    if (size := math.prod(map(len, matrix.values()))) > MAX_CASES:
        raise UsageError(
            f"{where}: the matrix has {size:,} cases, over the limit of {MAX_CASES:,}. Split it."
        )
    for combination in itertools.product(*matrix.values()):
        values = {key: value for key, value in entry.items() if key != "matrix"}
        for key, value in zip(matrix, combination, strict=True):
            values[key] = value
            label = (models.short_name(str(value)) if key in ("model", "corpus") else str(value)).lower()
            if isinstance(name := values.get("id"), str):
                field = f"{{{key}}}"
                values["id"] = name.replace(field, label) if field in name else f"{name}-{key}={label}"
        yield values


def _anchored(values: Table, aliases: Table, folder: Path) -> Table:
    """Replace a model's alias, and read paths from the suite's folder."""
    values = dict(values)
    if empty := next((key for key, value in values.items() if value == ""), None):
        raise UsageError(f"the case {values.get('id')!r} has an empty {empty}. Give it a value, or drop it.")
    if isinstance(name := values.get("model"), str):
        name = str(aliases.get(name, name))
        values["model"] = str(folder / Path(name).expanduser()) if models.is_local(name) else name
    for key, built_in in _PATH_KEYS.items():
        if isinstance(name := values.get(key), str) and name not in built_in:
            values[key] = str(folder / Path(name).expanduser())
    return values


def _parse(path: Path) -> Table:
    try:
        document = tomllib.loads(read_text(path, "the suite", MAX_SUITE_BYTES, UsageError))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    if document.get("format", FORMAT) != FORMAT:
        raise UsageError(
            f"{path} has format {document['format']!r}. Upgrade pplreg, or write format = {FORMAT}"
        )
    _refuse_unknown(document, {"format", "include", "models", "defaults", "case"}, str(path))
    return document


def _cases(path: Path) -> Iterator[Case]:
    document = _parse(path)
    if "include" in document:
        if document["include"] not in BUILT_IN:
            raise UsageError(f"{path}: include must name a built-in suite: {' or '.join(BUILT_IN)}")
        yield from load_suite(document["include"]).cases
    defaults, aliases = (_table(document, key, str(path)) for key in ("defaults", "models"))
    _refuse_unknown(defaults, _CASE_KEYS - {"id"}, f"{path}: [defaults]")
    entries = document.get("case", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UsageError(f"{path}: start each case with [[case]], in double brackets")
    for number, entry in enumerate(entries, 1):
        where = f"{path}: case {entry.get('id', number)!r}"
        nested = {
            key: _table(defaults, key, where) | _table(entry, key, where) for key in ("env", "tolerance")
        }
        for values in _expand(defaults | entry | nested, where):
            yield make_case(_anchored(values, aliases, path.absolute().parent), where)


def load_suite(name: str | Path) -> Suite:
    return _built_in(name) if name in BUILT_IN else _load(name, built_in=False)


@cache
def _built_in(name: str) -> Suite:
    return _load(name, built_in=True)


def _load(name: str | Path, built_in: bool) -> Suite:
    path = shipped("data") / f"{name}.toml" if built_in else Path(name).expanduser()
    if name == "" or not path.exists():
        raise UsageError(
            f"there is no suite {str(name)!r}. Name a TOML file, or one of {', '.join(BUILT_IN)}."
        )
    zoo = _cases(path.with_name(f"zoo-{name}.toml")) if built_in else ()
    cases: dict[str, Case] = {}
    for case in itertools.chain(_cases(path), zoo):
        if cases.setdefault(case.id.casefold(), case) is not case:
            raise UsageError(f"{path}: two cases have the id {case.id!r}. Rename one.")
        if len(cases) > MAX_CASES:
            raise UsageError(f"{path} has over {MAX_CASES:,} cases. Split it.")
    if not cases:
        raise UsageError(f"{path} has no cases. Add a [[case]] with an id and a model.")
    return Suite(str(name), tuple(cases.values()), built_in, from_file=True)


def single_case(model: str, **values: Any) -> Suite:
    """A model with `score`'s flags stands for a suite of one case."""
    if empty := next((key for key, value in {"model": model, **values}.items() if value == ""), None):
        raise UsageError(f"{empty} is empty. Give it a value, or drop it.")
    quantize = values.get("quantize")
    name = models.short_name(model) + (f"-{str(quantize).strip().lower()}" if quantize else "")
    given = {key: value for key, value in values.items() if value is not None}
    return Suite(name, (make_case({"id": name, "model": model, **given}, "the options"),))


def as_toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{name} = {as_toml(each)}" for name, each in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def as_suite_file(case: Case) -> str:
    keys = (f"{name} = {as_toml(value)}" for name, value in case.keys.items())
    return "\n".join(["format = 1", "", "[[case]]", *keys, ""])
