"""The GitHub workflows and actions. Their shell steps really run, with a stand-in for pplreg and nox."""

import itertools
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from pplreg.cli.parser import make_parser

ROOT = Path(__file__).parent.parent
MEASURE = "./.github/actions/measure"
COMMANDS = {"perplexity": "check", "refresh": "refresh", "variance": "variance", "explore": "explore"}
NEED_WRITE_ACCESS = {"push", "schedule", "workflow_dispatch"}
STAND_IN = """#!/bin/bash
printf '%s\\0' "$@" >> "$RUNNER_TEMP/calls"; echo >> "$RUNNER_TEMP/calls"
echo "$CMAKE_ARGS" > "$RUNNER_TEMP/cmake-args"
while (($#)); do
  if [[ $1 == --markdown ]]; then mkdir -p "$(dirname "$2")"; echo "the verdicts" > "$2"; fi
  shift
done
exit "${EXIT:-0}"
"""


def load(path):
    """Every scalar stays text, as it does for GitHub: `on` is not True."""
    return yaml.load(path.read_text(), yaml.BaseLoader)


WORKFLOWS = {path.stem: load(path) for path in sorted(ROOT.glob(".github/workflows/*.y*ml"))}
ACTIONS = {path.parent.name: load(path) for path in sorted(ROOT.glob(".github/actions/*/action.yml"))}
ACTIONS["pplreg"] = load(ROOT / "action.yml")
JOBS = {f"{name}/{key}": job for name, flow in WORKFLOWS.items() for key, job in flow["jobs"].items()}
STEPS = [
    step for owner in (*JOBS.values(), *(a["runs"] for a in ACTIONS.values())) for step in owner["steps"]
]
MEASURING = {name: step for name, job in JOBS.items() for step in job["steps"] if step.get("uses") == MEASURE}


def expand(text, context):
    """Only `a && 'b' || c`, which is all that reaches a shell here."""

    def value(found):
        options = ([term.strip() for term in option.split("&&")] for option in found[1].split("||"))
        values = ([t[1:-1] if t[0] == "'" else context.get(t) for t in terms] for terms in options)
        return next((each[-1] for each in values if all(each)), "")

    return re.sub(r"\$\{\{(.*?)\}\}", value, text)


def inputs(action, given):
    declared = ACTIONS[action]["inputs"]
    assert set(given) <= set(declared)
    return {
        f"inputs.{name}": given.get(name, expand(declared[name].get("default", ""), {})) for name in declared
    }


def step_named(steps, name):
    return next(step for step in steps if step.get("name") == name)


def matrix_rows(job):
    matrix = job.get("strategy", {}).get("matrix", {})
    axes = {key: ["cpu", "cuda", "metal"] if key == "backend" else values for key, values in matrix.items()}
    rows = matrix.get("include") or [
        dict(zip(axes, r, strict=True)) for r in itertools.product(*axes.values())
    ]
    return [
        {f"matrix.{key}": value for key, value in row.items()} | {"github.run_number": "7"} for row in rows
    ]


class Runner:
    def __init__(self, temp):
        self.temp, self.workspace = temp, temp / "workspace"
        self.workspace.mkdir()
        for name in ("nox", "pplreg"):
            (temp / name).write_text(STAND_IN)
            (temp / name).chmod(0o755)
        self.env = {
            "PATH": f"{temp}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(temp),
            "RUNNER_TEMP": str(temp),
            "GITHUB_OUTPUT": str(temp / "output"),
            "GITHUB_STEP_SUMMARY": str(temp / "summary"),
            "GITHUB_SERVER_URL": "https://github.invalid",
        }

    def run(self, step, context, **env):
        for name in ("calls", "output", "summary"):
            (self.temp / name).write_text("")
        own = {name: expand(value, context) for name, value in step.get("env", {}).items()}
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        return subprocess.run(command, cwd=self.workspace, env=self.env | env | own, check=False).returncode

    def read(self, name):
        return (self.temp / name).read_text()

    def calls(self):
        """What pplreg was given, through nox or not, as the real parser reads it."""
        lines = [line.split("\0")[:-1] for line in self.read("calls").splitlines()]
        lines = [[COMMANDS[words[1]], *words[3:]] if words[0] == "-s" else words for words in lines]
        return [make_parser().parse_args(words) for words in lines]

    def git(self, *words):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *map(str, words)]
        return subprocess.check_output(command, cwd=self.workspace, env=self.env, text=True).strip()

    def measure(self, job, row, **env):
        given = {
            key: expand(value, row | {"inputs.backend": "cuda"})
            for key, value in MEASURING[job]["with"].items()
        }
        step = step_named(ACTIONS["measure"]["runs"]["steps"], "Run pplreg")
        return self.run(step, inputs("measure", given), **env)

    def action(self, step, given, context=None, **env):
        context = inputs("pplreg", given) | {"steps.install.outputs.bin": str(self.temp)} | (context or {})
        return self.run(step_named(ACTIONS["pplreg"]["runs"]["steps"], step), context, **env)


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_actionlint_finds_nothing(tmp_path):
    paths = list(ROOT.glob(".github/workflows/*.y*ml"))
    for name, action in ACTIONS.items():  # it reads an action's steps only when they pose as a workflow's
        flow = {
            "on": {
                "workflow_call": {"inputs": {key: {"type": "string"} for key in action.get("inputs", {})}}
            },
            "jobs": {"action": {"runs-on": "ubuntu-24.04", "steps": action["runs"]["steps"]}},
        }
        paths.append(tmp_path / f"{name}.yml")
        paths[-1].write_text(yaml.safe_dump(flow, width=1000))
    done = subprocess.run(["actionlint", *paths], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("job", MEASURING)
def test_every_measurement_parses_and_is_strict(runner, job):
    for row in matrix_rows(JOBS[job]):
        assert runner.measure(job, row) == 0
        (call,) = runner.calls()
        assert call.strict and call.annotations and call.json and call.junit and call.html
        assert call.backend in ("cpu", "cuda", "metal")


def test_each_gate_requires_its_runners_backend():
    gates = {
        step["with"]["backend"]: JOBS[job]["runs-on"] for job, step in MEASURING.items() if "gate" in job
    }
    assert gates == {
        "cpu": "ubuntu-24.04",
        "cuda": ["self-hosted", "cuda"],
        "metal": ["self-hosted", "metal"],
    }


def test_the_tests_that_skip_by_themselves_are_given_what_they_need():
    runs = [step for step in STEPS if "nox -s tests" in step.get("run", "")]
    assert any("PPLREG_TEST_ENGINES" in step.get("env", {}) for step in runs)
    assert any("PPLREG_WIKITEXT=" in step["run"] and "-m real_models" in step["run"] for step in runs)
    assert any("mesa-vulkan-drivers" in step.get("run", "") for step in JOBS["tests/tests"]["steps"])


def test_no_pplreg_command_escapes_these_tests():
    pattern = re.compile(rf"""pplreg"? (check|refresh|variance|report|score)|-s ("\$|{"|".join(COMMANDS)})""")
    names = {step.get("name") for step in STEPS if pattern.search(step.get("run", ""))}
    assert names == {"Run pplreg", "Merge the shards", "Accept the results", "Install pplreg", "Check"}


@pytest.mark.parametrize("code", [0, 1, 125])
def test_the_summary_is_written_and_the_exit_code_kept(runner, code):
    merge = step_named(JOBS["nightly/report"]["steps"], "Merge the shards")
    for run in (
        lambda: runner.measure("gate-cpu/cpu", {}, EXIT=str(code)),
        lambda: runner.run(merge, {}, EXIT=str(code)),
        lambda: runner.action("Check", {"baselines": "mine"}, EXIT=str(code)),
    ):
        assert run() == code
        assert runner.read("summary") == "the verdicts\n"
        assert runner.calls()[0].annotations


def test_reports_are_uploaded_after_a_failure():
    uploads = [s for s in STEPS if "upload-artifact" in s.get("uses", "") and "reports" in s["with"]["path"]]
    assert uploads and all("!cancelled()" in step["if"] for step in uploads)
    assert "!cancelled()" in JOBS["nightly/report"]["if"]


def test_the_shards_cover_the_full_suite(runner):
    shards = set()
    for row in matrix_rows(JOBS["nightly/full"]):
        runner.measure("nightly/full", row)
        (call,) = runner.calls()
        assert call.suite == "full"
        shards.add(call.shard)
    assert shards == {(index + 1, len(shards)) for index in range(len(shards))}


def test_both_corpora_are_recorded_and_accepted(runner):
    recorded = {}
    for row in matrix_rows(JOBS["refresh/record"]):
        runner.measure("refresh/record", row)
        (call,) = runner.calls()
        assert (call.command, call.suite) == ("refresh", "full")
        recorded[call.json.name] = call.corpus
    assert set(recorded.values()) == {None, "sample"}
    runner.git("init")
    (runner.workspace / "baselines").mkdir()
    assert runner.run(step_named(JOBS["refresh/accept"]["steps"], "Accept the results"), {}) == 0
    assert [[path.name for path in call.results] for call in runner.calls()] == [[name] for name in recorded]


@pytest.mark.parametrize("asked", ["", "true"])
def test_failures_are_recorded_and_accepted_only_on_request(runner, asked):
    context = {"inputs.accept-failures": asked}
    runner.measure("refresh/record", matrix_rows(JOBS["refresh/record"])[0] | context)
    calls = list(runner.calls())
    runner.git("init")
    (runner.workspace / "baselines").mkdir()
    runner.run(step_named(JOBS["refresh/accept"]["steps"], "Accept the results"), context)
    assert [call.accept_failures for call in (*calls, *runner.calls())] == [bool(asked)] * 3


@pytest.mark.parametrize("name", WORKFLOWS)
def test_a_fork_cannot_reach_a_self_hosted_runner(name):
    flow = WORKFLOWS[name]
    hosted = all(re.fullmatch(r"ubuntu-[\d.]+", str(job.get("runs-on"))) for job in flow["jobs"].values())
    assert set(flow["on"]) <= NEED_WRITE_ACCESS | ({"pull_request"} if hosted else set())


def test_checkouts_take_the_events_own_commit_and_keep_no_credentials():
    checkouts = [step for step in STEPS if step.get("uses", "").startswith("actions/checkout@")]
    assert checkouts and all(step["with"] == {"persist-credentials": "false"} for step in checkouts)


def test_only_the_job_that_opens_the_pull_request_can_write():
    assert all(flow["permissions"] == {"contents": "read"} for flow in WORKFLOWS.values())
    raised = {name: job["permissions"] for name, job in JOBS.items() if "permissions" in job}
    assert raised == {"refresh/propose": {"contents": "write", "pull-requests": "write"}}
    job = JOBS["refresh/propose"]
    assert job["runs-on"].startswith("ubuntu-")
    assert not re.search(r"\./\.github|\b(pip|nox|python3?|pplreg)\b", str(job["steps"]))
    assert "secrets." not in str(WORKFLOWS)


def test_nothing_is_interpolated_into_a_shell():
    assert not [step["run"] for step in STEPS if "${{" in step.get("run", "")]


def test_every_job_has_a_time_limit():
    assert all("timeout-minutes" in job for job in JOBS.values())


def test_the_action_builds_the_backend_and_compares_with_the_base(runner):
    given = {"backend": "rocm", "cmake-args": "-DA=1", "suite": "my suite.toml", "args": "-k *\n--exact"}
    (runner.workspace / "file-that-a-glob-would-match").touch()
    assert runner.action("Check", given, {"steps.base.outputs.commit": "abc"}) == 0
    (call,) = runner.calls()
    assert call.strict and call.build and call.exact and not call.merge_base
    assert (call.engine, call.against, call.backend) == (".", "abc", "rocm")
    assert (call.suite, call.select) == ("my suite.toml", ["*"])
    assert runner.read("cmake-args").split() == ["-DGGML_HIP=ON", "-DA=1"]


def test_the_action_takes_baselines_in_place_of_a_base(runner):
    assert runner.action("Check", {"baselines": "mine"}) == 0
    (call,) = runner.calls()
    assert (call.baselines, call.against, call.backend) == (Path("mine"), None, "cpu")
    assert not runner.read("cmake-args").split()


def test_cmake_arguments_do_not_reach_the_quantizer(runner):
    home = runner.temp / "job"
    (tools := home / "pplreg/nox/bin").mkdir(parents=True)
    (tools / "pip").symlink_to(shutil.which("true"))
    (tools / "nox").symlink_to(runner.temp / "nox")
    context = {"steps.python.outputs.python-path": "true"}
    given = {"backend": "cuda", "cmake-args": "-DA=1"}
    assert runner.action("Install pplreg", given, context, CMAKE_ARGS="-DB=1", RUNNER_TEMP=str(home)) == 0
    assert not (home / "cmake-args").read_text().split()
    assert "\0--backend\0cpu\0" in (home / "calls").read_text()


@pytest.fixture
def commits(runner):
    """A shallow clone at `merge`, which joins `topic` to `tip`, the child of `old` on master."""
    origin, made = runner.temp / "origin", {}
    (origin / "include").mkdir(parents=True)
    (origin / "include/llama.h").touch()
    runner.git("init", "--initial-branch=master", origin)
    runner.git("-C", origin, "add", ".")
    tree = runner.git("-C", origin, "write-tree")
    history = {
        "old": [],
        "tip": ["old"],
        "topic": ["old"],
        "merge": ["tip", "topic"],
        "ahead": ["tip"],
        "alien": [],
    }
    for name, parents in history.items():
        flags = [word for parent in parents for word in ("-p", made[parent])]
        made[name] = runner.git("-C", origin, "commit-tree", tree, "-m", name, *flags)
    runner.git("-C", origin, "branch", "master", made["tip"])
    runner.git("-C", origin, "branch", "change", made["merge"])
    for name in ("ahead", "alien"):
        runner.git("-C", origin, "branch", name, made[name])
    runner.git("clone", "--depth=1", "--branch=change", origin.as_uri(), ".")
    return made


@pytest.mark.parametrize(
    ("ref", "given", "event", "expected"),
    [
        ("refs/pull/1/merge", {}, {"pull_request.base.sha": "old"}, "tip"),
        ("refs/heads/queue", {}, {"merge_group.base_sha": "old"}, "old"),
        ("refs/heads/master", {}, {"before": "old"}, "old"),
        ("refs/heads/change", {}, {"before": "topic"}, "tip"),
        ("refs/heads/master", {"against": "master"}, {"before": "old"}, "tip"),
        ("refs/heads/change", {"against": "ahead"}, {}, "tip"),
        ("refs/heads/change", {"against": "ahead", "args": "-v\n--no-merge-base"}, {}, "ahead"),
        ("refs/heads/change", {}, {"pull_request.base.sha": "ahead"}, "tip"),
        ("refs/heads/change", {"against": "alien"}, {}, 125),
        ("refs/heads/master", {"baselines": "mine"}, {}, 0),
        ("refs/heads/master", {}, {}, 2),
        ("refs/heads/change", {"against": "master", "baselines": "mine"}, {}, 2),
        ("refs/heads/change", {"against": "no-such-branch"}, {}, 125),
        ("refs/heads/change", {"against": "--all"}, {}, 125),
    ],
)
def test_the_action_fetches_the_base_into_a_shallow_checkout(runner, commits, ref, given, event, expected):
    context = {f"github.event.{key}": commits[name] for key, name in event.items()}
    context["github.event.repository.default_branch"] = "master"
    code = runner.action("Find the base", given, context, GITHUB_REF=ref, GITHUB_SHA=commits["merge"])
    if expected in commits:
        assert (code, runner.read("output")) == (0, f"commit={commits[expected]}\n")
        assert runner.git("cat-file", "-t", commits[expected]) == "commit"
    else:
        assert (code, runner.read("output")) == (expected, "")
