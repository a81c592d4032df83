"""Finding, building and refusing other people's engines."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from checkouts import build_in_tree, commit, edit, git, set_kernels, write
from conftest import snapshot

from pplreg.core.errors import PplregError
from pplreg.core.settings import Settings
from pplreg.engine.build import building, discovery
from pplreg.engine.child import log
from pplreg.engine.protocol import backend_of


def test_a_checkout_is_built_outside_its_tree_and_judged_against_a_ref(cli, suite, checkout):
    set_kernels('"scale"')
    before = snapshot("checkout")
    done = cli(
        "check", *suite, "-k", "whole", "--engine", "checkout", "--against", "master", "--baselines", "none"
    )
    assert (done.code, done.verdicts) == (1, {"whole": "regressed"}) and "tok/s" not in done.out
    assert (done.json["engine"]["commit"], done.json["engine"]["dirty"]) == (checkout, True)
    assert (done.json["against"]["commit"], done.json["against"]["dirty"]) == (checkout, False)
    assert snapshot("checkout") == before
    typo = cli("check", *suite, "--engine", "checkout", "--against", "mastre")
    assert typo.code == 125 and "neither a folder nor a git ref" in typo.out


def test_an_edited_but_unbuilt_kernel_never_passes(cli, suite, checkout):
    build_in_tree("-DGGML_SOMETHING=ON")
    assert "-DGGML_SOMETHING=ON" in building.cmake_options(Path("checkout/build"))
    assert cli("check", *suite, "-k", "whole", "--engine", "checkout").code == 0
    set_kernels('"scale"')
    for engine in ("checkout", "checkout/build", "checkout/build/bin"):
        stale = cli("check", *suite, "--engine", engine)
        assert stale.code == 125 and "ggml.c is newer than" in stale.out
    assert cli("check", *suite, "-k", "whole", "--engine", "checkout", "--build").code == 1
    shutil.copytree("checkout/build", "checkout/build-other")
    assert "several builds" in cli("doctor", "--engine", "checkout").out


@pytest.mark.parametrize("generator", ["Unix Makefiles", "Ninja"])
def test_the_build_system_tells_what_is_stale(checkout, generator):
    if generator == "Ninja" and not shutil.which("ninja"):
        pytest.skip("there is no ninja on PATH")
    write("ggml/src/more.c", '#include "table.tmpl"\n')
    write("ggml/src/table.tmpl", "int table = 1;\n")

    def refusal():
        before = snapshot("checkout")
        try:
            building.find("checkout", None, False, print)
        except PplregError as error:
            return str(error)
        finally:
            assert snapshot("checkout") == before
        return ""

    for path in ("ggml/src/table.tmpl", "CMakeLists.txt", "ggml/src/more.c"):
        build_in_tree("-G", generator)
        write("ggml/src/ggml-cpu/arch/arm/quants.c", "// This build does not compile it.\n")
        assert not refusal()
        time.sleep(0.02)  # the clock of files is coarse
        Path("checkout", path).touch()
        assert f"{path} is newer" in refusal()


def test_a_branch_is_built_on_its_base_and_a_new_file_is_noticed(cli, suite, checkout):
    write("ggml/src/other.c", "int other;\n")
    commit('""', "another file")
    options = [*suite, "-k", "whole", "--engine", "checkout", "--against", "master"]
    edit('FAULT ""', 'FAULT "rounding"')
    done = cli("check", *options)
    log = Path(re.search(r"the log is (.+)", done.err)[1]).read_text()
    assert done.code == 0 and "ggml.c.o" in log and "other.c.o" not in log
    write("ggml/src/new.c", "#error it is compiled\n")
    assert "ggml/src/new.c:1:2: error: #error it is compiled" in cli("check", *options).out


def test_a_build_outlives_the_cmake_that_configured_it(checkout, tmp_path, monkeypatch):
    Path("where.cmake").write_text('message("${CMAKE_COMMAND}")')
    real = Path(subprocess.run(["cmake", "-P", "where.cmake"], capture_output=True, text=True).stderr.strip())
    (tmp_path / "venv/bin").mkdir(parents=True)
    shutil.copy(real, tmp_path / "venv/bin")
    (tmp_path / "venv/share").symlink_to(real.parents[1] / "share")
    monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"), prepend=os.pathsep)
    first = building.find("checkout", None, True, print)
    shutil.rmtree(tmp_path / "venv")
    set_kernels('"scale"')
    assert building.find("checkout", None, True, print).backend_folder != first.backend_folder


def test_git_bisect_skips_what_does_not_build_and_finds_the_planted_commit(suite, checkout, tmp_path):
    faults = ['"rounding"', "syntax error", '"rounding "', '"crash"', '"crash "']
    commits = [commit(fault, f"step {number}") for number, fault in enumerate(faults)]
    git("-C", "checkout", "bisect", "start", "HEAD", checkout)
    command = [
        sys.executable,
        "-m",
        "pplreg",
        "check",
        "--engine",
        ".",
        "--build",
        "-k",
        "whole",
        "--backend",
        "cpu",
    ]
    paths = ["--suite", tmp_path / "suite.toml", "--baselines", tmp_path / "baselines"]
    assert f"{commits[3]} is the first bad commit" in git("-C", "checkout", "bisect", "run", *command, *paths)
    git("-C", "checkout", "checkout", commits[1])
    assert subprocess.run([*command, *paths], cwd="checkout", capture_output=True).returncode == 125


def test_the_reference_is_cached_by_what_it_could_read(cli, suite, faulty):
    options = [*suite, "-k", "whole", "--against", faulty]
    first, second = cli("check", *options, fault="none at all"), cli("check", *options, fault="none at all")
    assert first.verdicts == second.verdicts == {"whole": "identical"}
    assert "from the cache" in second.out and "from the cache" not in first.out
    assert cli("check", *options, fault="scale").verdicts == {"whole": "equivalent"}
    racing = cli("check", *options, fault="race")
    assert racing.code == 0 and "mended: the reference fails in a rerun" in racing.out


def test_headers_elsewhere(cli, tiny, small, prefix):
    (prefix / "include").rename("headers")
    assert "pass --headers" in cli("doctor", "--engine", prefix).out
    assert cli("score", tiny, *small, "--engine", prefix, "--headers", "headers").code == 0


def test_headers_with_another_layout_are_refused(cli, tiny, small, prefix):
    header = prefix / "include/llama.h"
    header.write_text(
        header.read_text().replace("uint32_t n_ubatch;", "uint32_t added[4]; uint32_t n_ubatch;")
    )
    done = cli("score", tiny, *small, "--engine", prefix)
    assert done.code == 125 and "--headers" in done.text


def test_fields_that_changed_places_are_caught_by_the_live_context(cli, tiny, small, prefix):
    header = prefix / "include/llama.h"
    text = (
        header.read_text()
        .replace("ggml_type type_k;", "ggml_type swap;")
        .replace("ggml_type type_v;", "ggml_type type_k;")
    )
    header.write_text(text.replace("ggml_type swap;", "ggml_type type_v;"))
    done = cli("score", tiny, *small, "--engine", prefix, "-ctk", "f32")
    assert done.code == 125 and "asked for f32/f16, but the engine reports f16/f32" in done.text


def test_a_setting_that_the_engine_lacks(cli, tiny, small, prefix):
    header = prefix / "include/llama.h"
    header.write_text(header.read_text().replace("use_extra_bufts", "unheard_of"))
    done = cli("score", tiny, *small, "--engine", prefix, "--no-repack")
    assert done.code == 125 and "lacks the setting repack" in done.text


@pytest.mark.skipif(sys.platform != "linux", reason="uses LD_LIBRARY_PATH")
def test_libraries_of_two_builds_are_never_mixed(cli, tiny, small, prefix, faulty, monkeypatch):
    monkeypatch.setenv(
        "LD_LIBRARY_PATH", os.pathsep.join([str(faulty / "lib"), os.environ.get("LD_LIBRARY_PATH", "")])
    )
    assert cli("score", tiny, *small, "--engine", prefix).code == 0
    for path in prefix.glob("lib/libggml-cpu*"):
        path.unlink()
    done = cli("score", tiny, *small, "--engine", prefix)
    assert done.code == 125 and "is not part of the engine" in done.text


def test_doctor_names_the_fix(cli, prefix, monkeypatch, tmp_path):
    healthy = cli("doctor")
    assert healthy.code == 0 and discovery.pinned().replace("==", " ") in healthy.out
    (prefix / "lib" / discovery.bundled().libraries[-1].name).rename(prefix / "lib/libllama.a")
    static = cli("doctor", "--engine", prefix)
    assert static.code == 125 and "-DBUILD_SHARED_LIBS=ON" in static.out
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "Install gcc or clang" in cli("doctor").out


def test_weights_left_on_the_cpu_are_not_taken_for_offload():
    text = "offloaded 7/7 layers to GPU\n  CPU_Mapped model buffer size = 1\n"
    with pytest.raises(PplregError, match="all weights on the CPU"):
        log.confirm_load(text, Settings(), "metal")
    assert log.confirm_load(text + "MTL0_Mapped model buffer size = 9\n", Settings(), "metal") == (7, 7)
    with pytest.raises(PplregError, match="asked for 3, but the engine reports 7"):
        log.confirm_load(text, Settings(gpu_layers=3), "metal")


def test_backend_names():
    names = [
        "MTL",
        "MTL0_Private",
        "Metal_Mapped",
        "CUDA1",
        "CUDA0_Split",
        "CUDA_Host",
        "Vulkan0",
        "CPU_REPACK",
        "Meta()",
    ]
    assert list(map(backend_of, names)) == ["metal"] * 3 + ["cuda"] * 2 + ["cpu", "vulkan", "cpu", "meta"]
