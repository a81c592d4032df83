"""Device kernels that use an edited definition, read from the source, where no code can be compared."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from pplreg.core.backends import GPU_BACKENDS
from pplreg.engine.coverage.diff import Edit
from pplreg.engine.coverage.sought import Sought, obstructed
from pplreg.engine.coverage.source import Definition, Source

# The name of a pipeline, the rest of it where a macro supplies that, and the template.
_INSTANCE = re.compile(r'host_name\("(\w+)"\s*([^)]*)\)\]\]\s*kernel\s+\w+\s+(\w+)')
_INCLUDE = re.compile(r'#\s*include\s*"(?:[^"]*/)?([^"/]+)"')
_OF_THE_CHIP = re.compile(r"(the #else of )?# ?(ifdef|ifndef|if) (?:defined ?\(?)?(GGML_METAL_HAS_\w+)\)?")
Compiled = Callable[[Source, int], bool]  # whether that line of it is


def is_host_function(definition: Definition | None) -> bool:
    """Whether a definition in a CUDA file is a function that runs on the CPU."""
    return bool(
        definition and definition.is_function and not re.search("__(global|device)__", definition.head)
    )


def _affected(
    tree: Path, backend: str, edits: Sequence[Edit], compiled: Compiled = lambda source, line: True
) -> Iterator[tuple[str, Definition]]:
    suffixes = GPU_BACKENDS[backend].kernel_suffixes
    paths = (p for p in sorted((tree / f"ggml/src/ggml-{backend}").rglob("*")) if p.suffix in suffixes)
    sources = {path.relative_to(tree).as_posix(): Source(path) for path in paths}
    included = {name for each in sources.values() for name in _INCLUDE.findall("\n".join(each.code))}

    def may_change(source: Source, each: Definition) -> bool:
        """The type of a kernel's signature is shared by other kernels, and holds none of its code."""
        is_code = not re.match(r"\s*typedef\s+decltype\b", each.text)
        return (
            is_code
            and compiled(source, each.lines.start)
            and not (backend == "cuda" and is_host_function(each))
        )

    left = [
        (path, each)
        for path, source in sources.items()
        for each in source.definitions
        if may_change(source, each)
    ]
    touches = ((edit, touch.number) for edit in edits for touch in edit.touches)
    holders = (
        (edit.path, edit.new.definition_at(line)) for edit, line in touches if compiled(edit.new, line)
    )
    found = [(path, each) for path, each in dict.fromkeys(holders) if each]
    while found:
        yield from found
        # A file that nothing includes is compiled by itself, so its names mean nothing elsewhere.
        shared = {each.name for path, each in found if Path(path).name in included or path not in sources}
        names = {path: shared | {each.name for own, each in found if own == path} for path in sources}
        done = set(found)
        left = [pair for pair in left if pair not in done]
        found = [(path, each) for path, each in left if each.words & names[path]]


def cuda_kernels(tree: Path, edits: Sequence[Edit]) -> list[Sought]:
    """The tracer reports mangled names, so each kernel is sought by a pattern."""
    kernels = {each.name: path for path, each in _affected(tree, "cuda", edits) if "__global__" in each.head}
    return [Sought(name, path, [{f"_Z*{len(name)}{name}*"}]) for name, path in kernels.items()]


def _branch_not_taken(source: Source, line: int, macros: Collection[str]) -> str | None:
    for _, condition in source.branches_at(line):
        if found := _OF_THE_CHIP.fullmatch(condition):
            negated = bool(found[1]) != (found[2] == "ifndef")
            if (found[3] in macros) == negated:
                return condition
    return None


def metal_kernels(tree: Path, edits: Sequence[Edit], macros: Collection[str]) -> list[Sought]:
    """`macros` are those that the chip compiles its shaders with."""
    kernels: dict[str, Sought] = {}
    absent = [
        each
        for edit in edits
        for touch in edit.touches
        if (branch := _branch_not_taken(edit.new, touch.number, macros))
        for each in obstructed(edit, "not-built", f"this chip does not take {branch}", [touch.number])
    ]
    for path, each in _affected(
        tree, "metal", edits, lambda source, line: not _branch_not_taken(source, line, macros)
    ):
        pipelines = [
            (template, name + "*" * bool(rest)) for name, rest, template in _INSTANCE.findall(each.text)
        ]
        if each.is_function and re.search(r"\bkernel\s+void\b", each.head) and "template" not in each.head:
            pipelines = [(each.name, each.name)]
        for name, sign in pipelines:
            kernels.setdefault(name, Sought(name, path)).instances.append({sign})
    return list(({each.name: each for each in absent} | kernels).values())
