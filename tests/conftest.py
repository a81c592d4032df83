import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import checkouts
import pytest
from hypothesis import settings

from pplreg.cli.main import main
from pplreg.commands import gate
from pplreg.engine import native
from pplreg.engine.build import discovery
from pplreg.engine.worker import Worker
from pplreg.inputs.zoo.generate import generate
from pplreg.inputs.zoo.recipe import recipe_of
from pplreg.runner.options import Options
from pplreg.runner.runner import Runner

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# The faulty engine's library only wraps the real one, which a program's linker must then follow.
LINKING = "-Wl,--no-as-needed,--copy-dt-needed-entries"
Executed = namedtuple("Executed", "request process started ended")
SUITE = """
[defaults]
model = "generated://tiny"
quantize = "F16"
corpus = "sample"
ctx_size = 64
batch_size = 64
chunks = 3
threads = 1
flash_attn = "on"
parity = ["whole-chunk"]

[[case]]
id = "whole"

[[case]]
id = "decode"
step = 1
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("slow_variants") and item.function in seen:
            item.add_marker("slow")
        seen.add(item.function)


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PPLREG_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in ("PPLREG_ENGINE", "CMAKE_ARGS", "FORCE_COLOR"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PPLREG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@dataclass
class Finished:
    code: int
    out: str
    err: str
    json: dict | None

    @property
    def text(self):
        return self.out + self.err

    @property
    def verdicts(self):
        return {case["id"]: case.get("verdict") for case in self.json["cases"]}

    def case(self, name=None):
        return next(case for case in self.json["cases"] if name in (None, case["id"]))


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, on the CPU unless it names a backend."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gate, "_MOST_JOBS", 1)  # unless it names --jobs; other tests have the other cores

    def run(command, *arguments, fault=None):
        words, output = [command, *map(str, arguments)], tmp_path / "last.json"
        output.unlink(missing_ok=True)
        if command not in ("report", "init", "list", "cache", "repro") and "--backend" not in words:
            words += ["--backend", "cpu"]
        if command not in ("doctor", "init", "list", "cache", "repro") and "--json" not in words:
            words += ["--json", str(output)]
        with monkeypatch.context() as patch:
            if fault:
                patch.setenv("FAULT", fault)
            try:
                code = main(words)
            except SystemExit as stop:
                code = stop.code
        out, err = capsys.readouterr()
        assert "Traceback" not in err, err
        strict = json.loads(output.read_text(), parse_constant=pytest.fail) if output.exists() else None
        return Finished(code, out, err, strict)

    return run


@pytest.fixture
def no_search(monkeypatch):
    """For a failure whose search for the op would use up its time, in a test of the verdict alone."""
    monkeypatch.setattr("pplreg.commands.check._SEARCH_SECONDS", 0)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "tiny.gguf"
    generate(recipe_of("tiny"), path)
    return path


@pytest.fixture(scope="session")
def quantized(tiny):
    """The path of the tiny model in a weight type."""

    def make(weights):
        with Runner(Options(backend="cpu")) as runner:
            return runner.models.get(str(tiny), weights).path

    return make


@pytest.fixture
def small():
    """The flags of a quick case."""
    return ["-f", "sample", "-c", "64", "-b", "64", "-t", "1", "--chunks", "2"]


def copy_bundled(prefix):
    bundled = discovery.bundled()
    shutil.copytree(bundled.libraries[-1].parent, prefix / "lib")
    shutil.copytree(bundled.includes[0], prefix / "include")
    return prefix


@pytest.fixture
def prefix(tmp_path):
    """An install prefix that a test may damage."""
    return copy_bundled(tmp_path / "prefix")


def wrap(root, source):
    flags = ["-shared", "-fPIC", "-w", f"-I{root}/include", "-Wl,-rpath,$ORIGIN", "-ldl"]
    files = [source, root / "lib/libggml-base.so.1", "-o", root / "lib/libggml-base.so"]
    subprocess.run([*native.compiler(), *files, *flags], check=True)


def misspell(engine, word, typo):
    """In libllama's own strings, such as the name of an architecture or of a tensor."""
    for library in engine.glob("lib/libllama.so*"):
        library.write_bytes(library.read_bytes().replace(word + b"\0", typo + b"\0"))
    return engine


@pytest.fixture(scope="session")
def faulty(tmp_path_factory):
    """The real engine, with kernels that go wrong as the variable FAULT says."""
    if sys.platform != "linux":
        pytest.skip("wrapping kernels needs ELF symbol interposition")
    root = copy_bundled(tmp_path_factory.mktemp("faulty"))
    wrap(root, checkouts.FAULTY_KERNELS)
    return root


@pytest.fixture
def with_fault(faulty, tmp_path):
    """Builds an engine with its faults and `more` C compiled in, so that two engines can differ."""
    numbers = itertools.count()

    def build(fault="", more=""):
        root = Path(shutil.copytree(faulty, tmp_path / f"engine-{next(numbers)}"))
        source = f'#define FAULT "{fault}"\n#include "{checkouts.FAULTY_KERNELS}"\n{more}\n'
        (root / "wrapper.c").write_text(source)
        wrap(root, root / "wrapper.c")
        return root

    return build


@pytest.fixture
def checkout(cli, faulty):
    """The commit of ./checkout."""
    if not shutil.which("cmake"):
        pytest.skip("building an engine needs CMake")
    return checkouts.create(faulty)


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    (folder / "suite.toml").write_text(SUITE)
    options = ["--suite", folder / "suite.toml", "--baselines", folder / "baselines", "--backend", "cpu"]
    subprocess.run([sys.executable, "-m", "pplreg", "refresh", *options], check=True, capture_output=True)
    return folder


@pytest.fixture
def suite(recorded, tmp_path):
    """The arguments for a suite of two cases, whose baselines are in the test's own ./baselines."""
    shutil.copytree(recorded, tmp_path, dirs_exist_ok=True)
    return ["--suite", "suite.toml"]


@pytest.fixture
def wikitext():
    if not os.environ.get("PPLREG_WIKITEXT"):
        pytest.skip("set PPLREG_WIKITEXT to wiki.test.raw")
    return Path(os.environ["PPLREG_WIKITEXT"])


def await_the_hang(process):
    """The faulty engine leaves this file as it begins to hang."""
    while not Path("hanging").exists():
        assert process.poll() is None
        time.sleep(0.05)


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit_baselines(change):
    for path in Path("baselines").rglob("*.json"):
        stored = json.loads(path.read_text())
        change(stored)
        path.write_text(json.dumps(stored))


def move_to_another_platform():
    (folder,) = Path("baselines").iterdir()
    folder.rename("baselines/cpu-riscv64")


def edit_suite(old, new):
    text = Path("suite.toml").read_text()
    assert old in text
    Path("suite.toml").write_text(text.replace(old, new))


def edit_result(name, change):
    saved = json.loads(Path(name).read_text())
    change(saved)
    Path(name).write_text(json.dumps(saved))


@pytest.fixture
def requests(monkeypatch):
    """Each request that reaches an engine, with its process and the times that it began and ended."""
    seen, run = [], Worker.run

    def timed(worker, request, *turn):
        started = time.monotonic()
        try:
            return run(worker, request, *turn)
        finally:
            seen.append(Executed(request, worker.pid, started, time.monotonic()))

    monkeypatch.setattr(Worker, "run", timed)
    return seen
