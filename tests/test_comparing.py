"""What `check --against` compares: which commit, built with which options, and described as it was built."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from checkouts import build_in_tree, commit, commit_all, edit, git, write

import pplreg
from pplreg.engine.build import building

SWITCHED = '#ifdef NEW_KERNEL\n#define FAULT "scale"\n#else\n#define FAULT ""\n#endif'
USES = "if (GGML_NEW)\ntarget_compile_definitions(ggml-base PRIVATE NEW_KERNEL)\nendif()\n"
FORCES = 'set(CMAKE_C_FLAGS "${CMAKE_C_FLAGS} -DNEW_KERNEL" CACHE STRING "" FORCE)\n'
# Scripts on master and on the branch. Each branch turns a wrong kernel on.
SCRIPTS = {
    "flipped": (f'option(GGML_NEW "" OFF)\n{USES}', f'option(GGML_NEW "" ON)\n{USES}'),
    "added": (USES, f'option(GGML_NEW "" ON)\n{USES}'),
    "dependent": (
        f'option(GGML_MINE "" OFF)\noption(GGML_NEW "" OFF)\n{USES}',
        f'option(GGML_MINE "" OFF)\noption(GGML_NEW "" ${{GGML_MINE}})\n{USES}',
    ),
    "forced": ("", FORCES),
}


def run_git(*arguments):
    return git("-C", "checkout", *arguments)


@pytest.fixture
def check(cli, suite, checkout, no_search):
    options = [*suite, "-k", "whole", "--engine", "checkout", "--build"]
    return lambda *more, against="master": cli("check", *options, "--against", against, *more)


@pytest.fixture
def behind(checkout):
    """The commit where `work` left master, which has since mended a fault."""
    fork = commit('"scale"', "a fault")
    run_git("branch", "work")
    commit('""', "mended")
    run_git("checkout", "work")
    write("README.md", "Words.\n")
    commit_all()
    return fork


@pytest.fixture
def scripts(checkout):
    """Commits one ending of CMakeLists.txt on master, and returns what writes the other on a branch."""
    plain = Path("checkout/CMakeLists.txt").read_text()

    def prepare(name):
        edit('#define FAULT ""', SWITCHED)
        write("CMakeLists.txt", plain + SCRIPTS[name][0])
        commit_all()
        run_git("checkout", "-b", "work")
        return lambda: write("CMakeLists.txt", plain + SCRIPTS[name][1])

    return prepare


def test_a_branch_that_is_behind_is_compared_with_the_merge_base(check, behind):
    done = check()
    assert (done.code, done.json["against"]["commit"]) == (0, behind)
    assert f"{behind[:10]}, the merge base of master and HEAD" in done.out and "with itself" in done.out
    assert [file["path"] for file in done.json["changes"]["files"]] == ["README.md"]
    tip = check("--no-merge-base")
    assert (tip.code, tip.json["against"]["commit"]) == (1, run_git("rev-parse", "master"))
    assert "--no-merge-base" in tip.case()["next_command"] and "merge base" not in tip.out
    options = {"select": "whole", "engine": "checkout", "against": "master", "backend": "cpu"}
    assert pplreg.check("suite.toml", merge_base=False, **options).against.commit != behind


def test_an_unfinished_merge_holds_the_commit_that_it_merges(cli, behind):
    run_git("merge", "--no-commit", "master")
    told = cli("doctor", "--engine", "checkout", "--against", "master").out
    assert f"master (commit {run_git('rev-parse', 'master')[:10]})" in told


def test_a_missing_merge_base_names_the_way_out(cli, check, behind):
    run_git("branch", "alien", run_git("commit-tree", "HEAD^{tree}", "-m", "alien"))
    done = check(against="alien")
    assert done.code == 125 and "no common ancestor" in done.out and "--no-merge-base" in done.out
    Path("checkout").rename("origin")
    git("clone", "--depth=1", "--no-single-branch", Path("origin").absolute().as_uri(), "checkout")
    done = check(against="origin/master")
    assert done.code == 125 and "git fetch --unshallow" in done.out


@pytest.mark.parametrize(
    ("name", "own_build"),
    [("flipped", None), ("forced", None), ("flipped", "before"), *((name, "after") for name in SCRIPTS)],
)
@pytest.mark.slow_variants
def test_each_side_gets_its_own_defaults(check, scripts, name, own_build):
    change, chosen = scripts(name), ["-DGGML_MINE=ON", "-DCMAKE_C_FLAGS=-DMINE"]
    if own_build:
        # Neither side builds without the user's own flag.
        write("ggml/src/mine.c", "#ifndef MINE\n#error the flag is lost\n#endif\n")
        commit_all()
        run_git("branch", "-f", "master")
    if own_build == "before":
        build_in_tree(*chosen)
    change()
    if own_build == "after":
        build_in_tree(*chosen)
    done = check()
    assert done.verdicts == {"whole": "regressed"}
    assert "ran" in {kernel["state"] for kernel in done.json["changes"]["kernels"]}


@pytest.mark.slow
def test_a_forced_flag_does_not_outlive_its_branch(cli, check, suite, scripts):
    scripts("forced")()
    assert cli("check", *suite, "-k", "whole", "--engine", "checkout").code == 1
    assert check().code == 1
    run_git("checkout", "CMakeLists.txt")
    assert cli("check", *suite, "-k", "whole", "--engine", "checkout").code == 0


def test_a_default_that_an_older_build_cached_is_not_kept(cli, suite, scripts, no_search, monkeypatch):
    change = scripts("flipped")
    build_in_tree()
    change()
    monkeypatch.setenv("GIT_COMMITTER_DATE", f"{int(time.time()) + 5} +0000")
    commit_all()
    options = [*suite, "-k", "whole", "--engine", "checkout"]
    assert cli("check", *options, "--build").code == 1
    build_in_tree()
    done = cli("check", *options, "--against", "master")
    assert done.code == 125 and "differs from a fresh configure in -DNEW_KERNEL" in done.out
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_NEW=OFF")
    assert cli("check", *options, "--build").code == 0


def test_a_library_of_the_last_tree_is_not_left_behind(checkout):
    script = Path("checkout/CMakeLists.txt").read_text()
    write("CMakeLists.txt", script + 'file(WRITE ${CMAKE_BINARY_DIR}/bin/libggml-blas.so "")\n')
    assert (building.find("checkout", None, True, print).backend_folder / "libggml-blas.so").exists()
    write("CMakeLists.txt", script)
    assert not (building.find("checkout", None, True, print).backend_folder / "libggml-blas.so").exists()


@pytest.mark.parametrize("own_flags", [False, True])
def test_both_builds_start_their_functions_on_a_cache_line(checkout, monkeypatch, own_flags):
    write("ggml/src/more.c", "int first(void) { return 1; }\nint second(void) { return 2; }\n")
    commit_all()
    if own_flags:
        monkeypatch.setenv("CMAKE_ARGS", "-DCMAKE_C_FLAGS=-Dsecond=renamed")
    origin = building.Origin("checkout", print, "master")
    for build in (origin.build_ref(True), origin.build(None, True)):
        lines = subprocess.check_output(["nm", build.libraries[0]], text=True)
        places = re.findall(rf"(?m)^(\w+) T _?(?:first|{'renamed' if own_flags else 'second'})$", lines)
        assert [int(place, 16) % 64 for place in places] == [0, 0]


def test_a_result_describes_what_was_built_though_the_user_moves_on(check, checkout, tmp_path, monkeypatch):
    run_git("checkout", "-b", "work")
    built = commit('"rounding"', "harmless")
    (wrapper := tmp_path / "tools/cmake").parent.mkdir()
    moves_on = f"cd {tmp_path}/checkout && git checkout -q master && echo 'int more;' > ggml/src/more.c"
    wrapper.write_text(f'#!/bin/sh\n({moves_on})\nexec {shutil.which("cmake")} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", str(wrapper.parent), prepend=os.pathsep)
    done = check()
    assert run_git("branch", "--show-current") == "master" and done.verdicts == {"whole": "equivalent"}
    assert [done.json["engine"][key] for key in ("commit", "branch", "dirty")] == [built, "work", False]
    assert [file["path"] for file in done.json["changes"]["files"]] == ["ggml/src/ggml.c"]
    assert check().json["engine"]["dirty"]  # by a source that git does not track


def test_a_build_that_is_compared_with_itself_says_so(cli, suite, prefix):
    Path("link").symlink_to(prefix)
    options = [*suite, "-k", "whole", "--engine", prefix, "--against"]
    for same in (f"{prefix}/", "link", prefix / "lib"):
        done = cli("check", *options, same)
        assert done.code == 2 and "is the engine under test" in done.err
    done = cli("check", *options, "bundled")
    assert done.code == 0 and "note: a build was compared with itself" in done.out


def test_two_builds_of_the_same_sources_say_so(cli, suite, checkout):
    build_in_tree("-DCMAKE_BUILD_TYPE=Debug")
    done = cli("check", *suite, "-k", "whole", "--engine", "checkout", "--against", "master")
    assert done.code == 0 and "both sides have the same sources" in done.out
