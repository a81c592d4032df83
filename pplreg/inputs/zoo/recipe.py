"""From a name such as `qwen3?width=320` to all that fixes a generated model's bytes."""

import math
import re
import tomllib
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pplreg.core.errors import UsageError, suggest

Table = dict[str, Any]
_FUNCTIONS = {"len": len, "max": max, "sum": sum, "int": int, "list": list, "range": range, "sqrt": math.sqrt}
_MAY_BE_ZERO = ("seed", "yarn", "groups_used")
_LARGEST = 1 << 24
_MOST_LAYERS = 256
# They are slow to make, and `explore` reads thousands of addresses.
_ADAPTERS: dict[type, TypeAdapter[object]] = {kind: TypeAdapter(kind) for kind in (bool, int, float, str)}


@dataclass(frozen=True)
class Recipe:
    about: str
    architecture: str
    parameters: Table
    keys: dict[str, str]  # expressions, as are the tensors
    layers: tuple[dict[str, str], ...]
    ends: dict[str, str]

    @property
    def kinds(self) -> str:
        return _kinds(self.parameters)

    @property
    def weights(self) -> int:
        """Roughly how many the model has."""
        sizes = self.parameters
        of_an_expert = sizes["expert_hidden" if "expert_feed_forward_length" in self.keys else "hidden"]
        columns = {
            "ffn_down.weight": 3 * sizes["hidden"],
            "ffn_down_exps.weight": 3 * sizes["experts"] * of_an_expert,
            "attn_norm.weight": 3 * max(sizes["width"], sizes["heads"] * sizes["head_size"]),
        }
        in_layers = sum(count for layer in self.layers for name, count in columns.items() if name in layer)
        return int(sizes["width"] * (2 * sizes["vocabulary"] + in_layers))

    def _has(self, tensor: str) -> bool:
        return any(name.startswith(tensor) for layer in self.layers for name in layer)

    @property
    def reserves_lanes(self) -> bool:
        """Whether the first lanes of the residual stream are kept for the router."""
        return self._has("ffn_gate_inp") and self.parameters["steady"]

    @property
    def has_routes(self) -> bool:
        """Whether one of those lanes names each token's experts, so that the embedding must stay exact."""
        return self.reserves_lanes and "expert_feed_forward_length" in self.keys

    @property
    def heavy_tails(self) -> bool:
        """Whether rounding can choose another expert, or another token to attend to."""
        return self._has("indexer") or (self._has("ffn_gate_inp") and not self.parameters["steady"])


@cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, "zoo", "eval")


def evaluate(expression: str, names: Table) -> Any:
    """Expressions come only from the package's own tables; a user gives plain values."""
    return eval(_compiled(expression), {"__builtins__": _FUNCTIONS, **names})


@cache
def _table(name: str) -> Table:
    return tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text(encoding="utf-8"))


def row_names() -> list[str]:
    return list(_table("architectures"))


def _row(name: str) -> Table:
    own = _table("architectures")[name]
    parent = _row(own["like"]) if "like" in own else {}
    tables = {key: parent.get(key, {}) | own.get(key, {}) for key in ("set", "layers", "keys", "tensors")}
    return {**parent, **own, **tables}


def _kinds(parameters: Table) -> str:
    pattern, layers = str(parameters["pattern"]), int(parameters["layers"])
    return (pattern + pattern[parameters["leading"] :] * layers)[:layers]


def _merged(blocks: list[Table], part: str) -> dict[str, str]:
    return {name: value for block in blocks for name, value in block.get(part, {}).items()}


def _blocks(names: str) -> list[Table]:
    return [_table("blocks")[name] for name in names.split()]


def _in_use(row: Table, defaults: Table) -> list[str]:
    blocks = _blocks(" ".join(("ends", row.get("ends", ""), *row["layers"].values())))
    values = [*_merged([*blocks, row], "keys").values(), *(str(b.get("tensors")) for b in (*blocks, row))]
    words = {"seed", "adds_bos", "layers", "usual_mix", *re.findall(r"\w+", " ".join(values))}
    words |= {"steady"} if "router" in words else set()
    for name, default in reversed(defaults.items()):
        if name in words and isinstance(default, str):
            words |= set(re.findall(r"\w+", default))
    return [name for name in defaults if name in words and name != "pattern"]


def _override(name: str, text: str, default: object) -> object:
    try:
        value = _ADAPTERS[type(default)].validate_python(text)
    except ValidationError as error:
        raise UsageError(f"{name} is {text!r}, but must be a value like {str(default).lower()}") from error
    most = _MOST_LAYERS if name == "layers" else _LARGEST
    if isinstance(value, int | float) and not isinstance(value, bool):
        zero = name in _MAY_BE_ZERO
        if not (0 < value <= most or (zero and value == 0)):
            raise UsageError(f"{name} is {text}, but must be {'from' if zero else 'over'} 0, up to {most}")
    return value


@cache
def parameters_of(name: str) -> list[str]:
    """Those that can change this row's model."""
    return _in_use(row := _row(name), _table("parameters") | row["set"])


def parent_of(name: str) -> str | None:
    parent: str | None = _table("architectures")[name].get("like")
    return parent


def parse_address(address: str) -> tuple[str, dict[str, str]]:
    name, _, query = address.partition("?")
    return name, {key: text for key, _, text in (pair.partition("=") for pair in query.split("&") if pair)}


def address_of(name: str, parameters: Table) -> str:
    query = "&".join(f"{key}={str(value).lower()}" for key, value in parameters.items())
    return f"{name}?{query}" if query else name


def _parameters(name: str, row: Table, given: dict[str, str]) -> Table:
    defaults = _table("parameters") | row["set"]
    if unknown := [key for key in given if key not in parameters_of(name)]:
        raise UsageError(
            f"{name} has no parameter {unknown[0]!r}; {suggest(unknown[0], parameters_of(name))}"
        )
    values: Table = {}
    for key, default in defaults.items():
        value = evaluate(default[1:].strip(), values) if str(default).startswith("=") else default
        values[key] = _override(key, given[key], value) if key in given else value
    return values


@lru_cache(maxsize=4096)
def recipe_of(address: str) -> Recipe:
    name, given = parse_address(address)
    if name not in row_names():
        raise UsageError(f"there is no generated model {name!r}; {suggest(name, row_names())}")
    row = _row(name)
    parameters = _parameters(name, row, given)
    by_letter = {letter: _blocks(names) for letters, names in row["layers"].items() for letter in letters}
    ends = [*_blocks(f"ends {row.get('ends', '')}"), row]
    everything = [*(block for letter in parameters["pattern"] for block in by_letter[letter]), *ends]
    for need in (need for block in everything for need in block.get("needs", ())):
        if not evaluate(need, parameters):
            found = (
                f"{word} is {parameters[word]}" for word in re.findall(r"\w+", need) if word in parameters
            )
            raise UsageError(f"{name} needs {need}, but {', '.join(dict.fromkeys(found))}. Change one.")
    return Recipe(
        row["about"],
        row["architecture"],
        parameters,
        _merged(everything, "keys"),
        tuple(_merged(by_letter[kind], "tensors") for kind in _kinds(parameters)),
        _merged(ends, "tensors"),
    )
