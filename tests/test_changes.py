"""`check` says which changed code ran, and does not pass a change that did not."""

import shutil
from pathlib import Path

import pytest
from checkouts import build_in_tree, commit_all, edit, git, write
from conftest import edit_suite, snapshot

import pplreg
from pplreg.core.runs import Role

UNREACHED = """
void ggml_compute_forward_conv_2d(const void *params, struct ggml_tensor *node) {
    scale(node, 0, 1, UNIT);
}
"""
ROPE_LINE = "    int position = *(int *)node->src[1]->data;\n"
RARE_BRANCH = "    if (node->ne[2] > 4096) {\n        scale(node, 0, 1, 1);\n    }\n"


@pytest.fixture
def check(cli, suite, checkout):
    """Against a master that has a kernel which no case runs, and a header that two kernels share."""
    write("ggml/src/shared.h", "#define UNIT 1.0f\n#define HALF 0.5f\n")
    write("ggml/src/more.c", "")
    edit("static int contexts;", f'#include "shared.h"\n{UNREACHED}\nstatic int contexts;')
    edit(ROPE_LINE, f"{ROPE_LINE}    scale(node, 0, 0, UNIT);\n{RARE_BRANCH}")
    commit_all()
    return lambda *more: cli("check", *suite, "--engine", "checkout", "--against", "master", *more)


def states(done):
    return {kernel["name"]: kernel["state"] for kernel in done.json["changes"]["kernels"]}


def test_an_edit_that_no_case_runs_is_not_measured(check):
    edit("scale(node, 0, 1, UNIT);", "scale(node, 0, 2, UNIT);")
    done = check("--junit", "r.xml", "--markdown", "r.md", "--annotations")
    assert (done.code, set(done.verdicts.values())) == (125, {"identical"})
    advice = "Not run: ggml_compute_forward_conv_2d. No text model uses it; try test-backend-ops -o CONV_2D."
    assert all(advice in text for text in (done.out, Path("r.xml").read_text()))
    assert "text model uses it; try test-backend-ops -o CONV_2D" in Path("r.md").read_text()
    assert "--allow-untested" in done.out and "::error" in done.out
    allowed = check("--allow-untested")
    assert allowed.code == 0 and allowed.out.splitlines()[0].endswith("none of the changed code ran")


@pytest.mark.parametrize("fault", ["softmax-gain", "softmax-abort"])
@pytest.mark.slow_variants
def test_a_case_with_an_inherited_failure_does_not_test_the_change(check, fault):
    edit('#define FAULT ""', f'#define FAULT "{fault}"')
    commit_all()
    edit_suite('id = "whole"', 'id = "whole"\nparity = ["flash-attn"]')
    edit('    if (on("softmax-gain"))', '    scale(node, 0, 1, UNIT);\n    if (on("softmax-gain"))')
    done = check()
    assert (done.code, states(done)) == (125, {"ggml_compute_forward_soft_max": "not-run"})
    assert "inherited" in done.case("whole")["known"]


def test_a_fusion_that_the_branch_no_longer_runs_is_reported(check):
    unfused = (
        '__attribute__((constructor)) static void unfuse(void) { setenv("GGML_CPU_DISABLE_FUSION", "1", 1); }'
    )
    edit(ROPE_LINE, f"{ROPE_LINE}    scale(node, 0, 0, HALF);\n")
    assert check().json["changes"]["no_longer_run"] == []
    edit("static int contexts;", f"static int contexts;\n{unfused}")
    done = check()
    assert done.code == 0 and "1 kernel of the reference no longer runs" in done.out.splitlines()[0]
    assert "the branch does not: ggml_compute_forward_rms_norm_mul_fused." in done.out


def test_a_changed_op_with_no_exact_reference_is_the_first_suspect(check):
    edit('#define FAULT ""', '#define FAULT "renamed"')
    edit('"NEWGLU"', '"GLU"')
    commit_all()
    edit('    if (on("scale"))', '    scale(node, 0, size, 1.02f);\n    if (on("scale"))')
    done = check("-k", "whole")
    assert (done.code, done.json["culprits"][0]["op"]) == (1, "GLU") and "its kernel was changed" in done.out


def test_a_harmless_edit_names_the_cases_that_ran_it(check, requests):
    edit(ROPE_LINE, f"{ROPE_LINE}    if (node->ne[2] == 1) {{\n        scale(node, 0, 0, 2);\n    }}\n")
    done = check("--require-coverage")
    assert done.code == 0 and "Ran: ggml_compute_forward_rope (2 cases)." in done.out
    edit("scale(node, 0, 0, 2);", "scale(node, 0, 0, 3);")
    commit_all()
    edit("scale(node, 0, 0, 3);", "scale(node, 0, 0, 4);")
    requests.clear()
    done = check()
    assert done.code == 0 and done.json["changes"]["kernels"][0]["cases"] == ["decode"]
    first = next(each.request for each in requests if each.request.role is Role.TESTED)
    assert "Run by: decode." in done.out and first.job.settings.step == 1  # `decode` goes first
    assert check("-k", "whole").code == 125


def test_a_line_in_a_branch_that_no_case_takes_has_not_run(check):
    edit("scale(node, 0, 1, 1);", "scale(node, 0, 2, 1);")
    assert states(done := check()) == {"ggml_compute_forward_rope": "not-run"} and done.code == 125
    edit("scale(node, 0, 0, UNIT);", "scale(node, 1, 1, UNIT);")
    done = check()
    assert done.code == 0 and "some changed lines did not run" in done.out
    assert [line["ran"] for line in done.json["changes"]["files"][0]["lines"]] == [True, False]
    assert check("--require-coverage").code == 125


def test_what_only_the_warm_up_runs_is_not_tested(check):
    edit(ROPE_LINE, f"{ROPE_LINE}    if (node->ne[2] == 2) {{\n        scale(node, 0, 0, 2);\n    }}\n")
    commit_all()
    edit("scale(node, 0, 0, 2);", "scale(node, 0, 9, 2);")
    assert states(done := check()) == {"ggml_compute_forward_rope": "not-run"} and done.code == 125


def test_a_line_below_an_untouched_branch_does_not_answer_for_it(check):
    edit(RARE_BRANCH, f"{RARE_BRANCH}    float factor;\n    factor = UNIT;\n    scale(node, 0, 0, factor);\n")
    assert check("--require-coverage").code == 0


def test_a_deleted_line_counts_where_it_stood(check):
    edit(RARE_BRANCH, RARE_BRANCH.replace("1, 1);\n", "1, 1);\n        scale(node, 1, 2, 1);\n"))
    commit_all()
    edit("        scale(node, 1, 2, 1);\n", "")
    assert states(check()) == {"ggml_compute_forward_rope": "not-run"}


def test_a_header_names_the_kernels_that_it_changes(check):
    edit("UNIT 1.0f", "UNIT 2.0f", "ggml/src/shared.h")
    done = check()
    assert states(done) == {"ggml_compute_forward_conv_2d": "not-run", "ggml_compute_forward_rope": "ran"}
    assert done.code == 0 and done.out.splitlines()[0].endswith("1 of 2 changed kernels ran")


def test_comments_docs_and_moved_lines_are_no_kernel_changes(check):
    edit("static int contexts;", "// Every line below moves.\n\nstatic int contexts;")
    write("docs/ops.md", "Words.\n")
    write("tests/test-rope.cpp", "int main() {}\n")
    git("-C", "checkout", "add", "--all")
    done = check("--require-coverage")
    assert (done.code, states(done)) == (0, {}) and "docs/ops.md" in done.out


@pytest.mark.parametrize(
    ("path", "text", "words"),
    [
        ("ggml/src/ggml-cuda/mmvq.cu", "#error no\n", "mmvq.cu. This build has no cuda backend"),
        ("ggml/src/ggml-metal/a.metal", "kernel void kernel_a() {\n}\n", "kernel_a. This build has no metal"),
        ("ggml/src/ggml-cpu/arch/s390/q.c", "void dot() {\n}\n", "dot. This build is not for the s390"),
        (
            "ggml/src/more.c",
            "#ifdef OTHER\nvoid f() {\n}\n#endif\n",
            "f. This build does not take #ifdef OTHER",
        ),
    ],
)
@pytest.mark.slow_variants
def test_code_that_the_build_lacks_is_named_as_that(check, path, text, words):
    write(path, text)
    done = check("--strict")
    assert done.code == 125 and "Not in this build: " in done.out and words in done.out


@pytest.mark.parametrize("generator", ["Unix Makefiles", "Ninja"])
@pytest.mark.slow_variants
def test_a_users_own_build_is_traced_against_its_baselines_commit(cli, check, suite, generator):
    if generator == "Ninja" and not shutil.which("ninja"):
        pytest.skip("there is no ninja on PATH")
    options = [*suite, "--engine", "checkout"]
    build_in_tree("-G", generator)
    assert "what this checkout changes is not known" in cli("check", *options).out
    assert cli("check", *options, "--require-coverage").code == 125
    assert cli("refresh", *options, "--baselines", "own").code == 0
    edit("UNIT 1.0f", "UNIT 2.0f", "ggml/src/shared.h")
    build_in_tree()
    before = snapshot("checkout")
    done = cli("check", *options, "--baselines", "own")
    assert sorted(states(done).values()) == ["not-run", "ran"] and snapshot("checkout") == before


@pytest.mark.slow
def test_shards_are_judged_together(cli, check):
    edit(ROPE_LINE, f"{ROPE_LINE}    if (node->ne[2] == 1) {{\n        scale(node, 0, 0, 2);\n    }}\n")
    commit_all()
    edit("scale(node, 0, 0, 2);", "scale(node, 0, 0, 3);")

    def together():
        assert [check("--shard", f"{at}/2", "--json", f"{at}.json").code for at in (1, 2)] == [0, 0]
        return pplreg.load("1.json", "2.json").exit_code

    assert together() == 0
    commit_all()
    edit("scale(node, 0, 1, UNIT);", "scale(node, 0, 2, UNIT);")
    assert together() == 125


def add_to_script(text):
    write("CMakeLists.txt", f"{Path('checkout/CMakeLists.txt').read_text()}{text}\n")


@pytest.mark.parametrize(
    ("text", "code", "more"),
    [
        ("# a comment\n#[[ and\nanother ]]", 125, {}),
        ('option(GGML_IDLE "" ON)\ntarget_compile_options(ggml-base PRIVATE -Wall -DIDLE)', 125, {}),
        ("target_link_libraries(ggml-base m)", 125, {"ggml-base": "unseen"}),
        ("target_compile_options(ggml-base PRIVATE -O1)", 0, {"ggml/src/ggml.c": "ran"}),
    ],
)
@pytest.mark.slow_variants
def test_a_build_script_counts_by_its_effect(check, text, code, more):
    edit("scale(node, 0, 1, UNIT);", "scale(node, 0, 2, UNIT);")
    add_to_script(text)
    done = check("-k", "whole")
    assert (done.code, states(done)) == (code, {"ggml_compute_forward_conv_2d": "not-run", **more})


@pytest.mark.parametrize(
    "script",
    [
        "target_compile_definitions(ggml-base PRIVATE COUNT=1)",
        'file(WRITE ${CMAKE_BINARY_DIR}/made/count.h "#define COUNT 1")\n'
        "target_compile_options(ggml-base PRIVATE -I${CMAKE_BINARY_DIR}/made -include count.h)",
    ],
)
def test_a_macro_from_a_build_script_names_the_kernels_that_it_changes(check, script):
    edit("scale(node, 0, 1, UNIT);", "scale(node, 0, COUNT, UNIT);")
    add_to_script(script)
    commit_all()
    edit(script, script.replace("1", "2"), "CMakeLists.txt")
    done = check("-k", "whole")
    assert (done.code, states(done)) == (125, {"ggml_compute_forward_conv_2d": "not-run"})
