"""Device kernels that use an edited definition, read from the source, where no code can be compared."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pplreg.core.backends import GPU_BACKENDS
from pplreg.engine.coverage.diff import Edit
from pplreg.engine.coverage.sought import Sought
from pplreg.engine.coverage.source import Definition, Source

# The name of a pipeline, the rest of it where a macro supplies that, and the template.
_INSTANCE = re.compile(r'host_name\("(\w+)"([^)]*)\)\]\]\s*kernel\s+\w+\s+(\w+)')


def is_host_function(definition: Definition | None) -> bool:
    """Whether a definition in a CUDA file is a function that runs on the CPU."""
    return bool(
        definition and definition.is_function and not re.search("__(global|device)__", definition.head)
    )


def _affected(tree: Path, backend: str, edits: Sequence[Edit]) -> Iterator[tuple[str, Definition]]:
    suffixes = GPU_BACKENDS[backend].kernel_suffixes
    paths = (p for p in sorted((tree / f"ggml/src/ggml-{backend}").rglob("*")) if p.suffix in suffixes)
    left = [(path.relative_to(tree).as_posix(), each) for path in paths for each in Source(path).definitions]
    left = [(path, each) for path, each in left if backend != "cuda" or not is_host_function(each)]
    holders = ((edit.path, edit.new.definition_at(touch.number)) for edit in edits for touch in edit.touches)
    found = [(path, each) for path, each in dict.fromkeys(holders) if each]
    while found:
        yield from found
        names, done = {each.name for _, each in found if each.name}, set(found)
        left = [pair for pair in left if pair not in done]
        found = [(path, each) for path, each in left if each.words & names]


def cuda_kernels(tree: Path, edits: Sequence[Edit]) -> list[Sought]:
    """The tracer reports mangled names, so each kernel is sought by a pattern."""
    kernels = {each.name: path for path, each in _affected(tree, "cuda", edits) if "__global__" in each.head}
    return [Sought(name, path, [{f"_Z*{len(name)}{name}*"}]) for name, path in kernels.items()]


def metal_kernels(tree: Path, edits: Sequence[Edit]) -> list[Sought]:
    kernels: dict[str, Sought] = {}
    for path, each in _affected(tree, "metal", edits):
        pipelines = [
            (template, name + "*" * bool(rest)) for name, rest, template in _INSTANCE.findall(each.text)
        ]
        if each.is_function and re.search(r"\bkernel\s+void\b", each.head) and "template" not in each.head:
            pipelines = [(each.name, each.name)]
        for name, sign in pipelines:
            kernels.setdefault(name, Sought(name, path)).instances.append({sign})
    return list(kernels.values())
