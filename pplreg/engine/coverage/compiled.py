"""Device kernels whose compiled code differs between two builds. That covers headers and templates."""

import ctypes
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import xxhash
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from pplreg.core.errors import PplregError
from pplreg.engine.coverage import units
from pplreg.engine.coverage.sought import Sought, demangled, kernel_name
from pplreg.store.files import cache_dir, digest_of, made_once

Digests = dict[str, str]
_SPIRV = b"\x03\x02\x23\x07"


def _kept(file: Path, read: Callable[[], Digests]) -> Digests:
    path = cache_dir("coverage") / f"kernels-{digest_of(file)}.json"
    return dict(json.loads(made_once(path, lambda target: target.write_text(json.dumps(read()))).read_text()))


def _cubin_kernels(cubin: Path) -> Digests:
    def read() -> Digests:
        with cubin.open("rb") as file:
            code = (section for section in ELFFile(file).iter_sections() if section.name.startswith(".text."))
            return {each.name.removeprefix(".text."): xxhash.xxh3_64_hexdigest(each.data()) for each in code}

    return _kept(cubin, read)


def _cuda_kernels(library: Path, cuobjdump: Path) -> Digests:
    def read() -> Digests:
        copies = defaultdict(set)  # one for each kind of GPU, and each file that has the kernel
        with tempfile.TemporaryDirectory(dir=cache_dir("scratch")) as folder:
            units.run([cuobjdump, "-xelf", "all", library.resolve()], Path(folder))
            for cubin in Path(folder).iterdir():
                for symbol, digest in _cubin_kernels(cubin).items():
                    copies[symbol].add(digest)
        return {symbol: "".join(sorted(digests)) for symbol, digests in copies.items()}

    return _kept(library, read)


def changed_cuda_kernels(old: Path, new: Path, cuobjdump: Path, tree: Path) -> list[Sought]:
    """A kernel's sign is its symbol. That can hold a hash of its file's path, so signatures are compared."""
    then, now = (_cuda_kernels(library, cuobjdump) for library in (old, new))
    signatures = demangled({*then, *now})
    unchanged = {(signatures[symbol], digest) for symbol, digest in then.items()}
    former = {signatures[symbol]: symbol for symbol in then}
    kernels: dict[str, Sought] = {}
    for symbol, digest in sorted(now.items()):
        if (signatures[symbol], digest) not in unchanged:
            name = kernel_name(signatures[symbol], tree)
            kernel = kernels.setdefault(name, Sought(name))
            kernel.instances.append({symbol})
            kernel.symbols.add(former.get(signatures[symbol], symbol))
    return list(kernels.values())


def _shaders(library: Path) -> dict[str, bytes]:
    """ggml embeds each as an array named after it. Newer builds do not export those names."""
    with library.open("rb") as file:
        elf, content = ELFFile(file), library.read_bytes()
        tables = (section for section in elf.iter_sections() if isinstance(section, SymbolTableSection))
        shifts = [section["sh_offset"] - section["sh_addr"] for section in elf.iter_sections()]
        arrays = {
            each.name.removesuffix("_data"): content[
                (start := each["st_value"] + shifts[each["st_shndx"]]) : start + each["st_size"]
            ]
            for table in tables
            for each in table.iter_symbols()
            if each.name.endswith("_data") and isinstance(each["st_shndx"], int)
        }
    if not (shaders := {name: code for name, code in arrays.items() if code.startswith(_SPIRV)}):
        raise PplregError(f"{library.name} does not name its shaders; build it without stripping")
    return shaders


def _sign(tracer: Path, code: bytes) -> str:
    sign = ctypes.CDLL(str(tracer)).pr_shader_sign
    sign.restype, sign.argtypes = ctypes.c_char_p, (ctypes.c_char_p, ctypes.c_size_t)
    return str(sign(code, len(code)).decode())


def shader_names(library: Path, tracer: Path) -> dict[str, str]:
    """By their signs. Of shaders with the same code, the first name serves."""
    return {_sign(tracer, code): name for name, code in sorted(_shaders(library).items(), reverse=True)}


def changed_shaders(old: Path, new: Path, tracer: Path) -> list[Sought]:
    before = _shaders(old)
    return [
        Sought(name, instances=[{_sign(tracer, code)}])
        for name, code in sorted(_shaders(new).items())
        if code != before.get(name)
    ]
