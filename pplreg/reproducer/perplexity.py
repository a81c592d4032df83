"""A `llama-perplexity` command, or a pair of them, whose numbers plainly show the failure."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pplreg.checks.calibration import calibrate
from pplreg.core.errors import PplregError
from pplreg.core.exhibit import Exhibit
from pplreg.core.findings import Calibrated
from pplreg.core.runs import Job, Role, Run, RunRequest, Tokens
from pplreg.core.settings import Settings
from pplreg.inputs.corpus import Corpus
from pplreg.reproducer.scene import ADAPTER, BUILDS, MODEL, TEXT, Scene

_VALUES = {
    "gpu_layers": "-ngl",
    "cache_type_k": "-ctk",
    "cache_type_v": "-ctv",
    "rope_scaling": "--rope-scaling",
    "rope_scale": "--rope-scale",
    "rope_freq_base": "--rope-freq-base",
    "yarn_orig_ctx": "--yarn-orig-ctx",
    "override_tensor": "-ot",
    "override_kv": "--override-kv",
    "n_cpu_moe": "-ncmoe",
    "tensor_split": "-ts",
    "split_mode": "-sm",
}
_SWITCHES = {
    "repack": "--no-repack",
    "kv_offload": "-nkvo",
    "op_offload": "--no-op-offload",
    "kv_unified": "-kvu",
    "swa_full": "--swa-full",
    "cpu_moe": "--cpu-moe",
    "mmap": "--no-mmap",
}
# Changes of the mean NLL: one that ends the search, the least worth showing, and the least to follow up.
_PLAIN, _LEAST, _A_TRACE = 0.03, 0.01, 0.0005
_TEXTS = 8  # the errors of single tokens may cancel in one
_BEYOND_NOISE = 10  # standard errors of a harmless change
_CHARACTERS_PER_TOKEN, _PASSES_OF_A_RACE = 8, 3

Figure = float | str  # a perplexity, or what happened in its place


def _chunks(settings: Settings) -> int:
    return max(2, settings.sequences)  # the tool wants two


def _words(job: Job) -> list[str]:
    settings = job.settings
    words = ["-m", MODEL, "-f", TEXT, "-c", settings.ctx_size, "-b", settings.batch_size]
    words += ["-ub", settings.ubatch_size, "--chunks", _chunks(settings), "-t", settings.threads]
    words += ["-fa", settings.flash_attn, *(["-dev", "none"] if job.backend == "cpu" else [])]
    words += ["-dev", ",".join(job.devices)] if job.devices and job.backend != "cpu" else []
    unusual = [name for name, value in vars(settings).items() if value != getattr(Settings, name)]
    words += [word for name in unusual if name in _VALUES for word in (_VALUES[name], vars(settings)[name])]
    words += [_SWITCHES[name] for name in unusual if name in _SWITCHES]
    return list(map(str, [*words, *(["--lora", ADAPTER] if job.adapter else [])]))


def _texts(scene: Scene) -> Iterator[Corpus]:
    case = scene.trial.prepared.case
    whole = scene.prepare.corpus(case).text
    size = _CHARACTERS_PER_TOKEN * case.settings.ctx_size * _chunks(case.settings)
    for number in range(_TEXTS if case.generated else 1):
        start = number * len(whole) // _TEXTS
        yield Corpus(TEXT, (whole * (2 + size // len(whole)))[start : start + size])


class _Search:
    """On one text."""

    def __init__(self, scene: Scene, corpus: Corpus) -> None:
        self._scene, self._corpus, self.has_a_trace = scene, corpus, False

    def write_text(self) -> None:
        (self._scene.folder / TEXT).write_text(self._corpus.text + "\n", encoding="utf-8")

    def _as_the_tool_runs(self, request: RunRequest) -> list[RunRequest]:
        """It has no steps and edits no cache. Small ubatches may stand in for the steps."""
        own, prepared = request.job.settings, self._scene.trial.prepared
        plain = replace(own.plain(), step=None, ramp=False, score_from=None, parse_special=False)
        at_once = (1 if own.ramp else own.scored_at_once) * own.sequences
        sizes = [at_once, 2 * at_once] if own.step or own.cache_op else []
        ids = self._scene.prepare.chunks(prepared.engine, prepared.model, self._corpus, plain, _chunks(plain))
        request = replace(
            request, tokens=Tokens.of(ids), batches=tuple(plain.batches(len(ids))), census=False
        )
        ways = (replace(plain, ubatch_size=size) for size in dict.fromkeys([own.ubatch_size, *sizes]))
        job = replace(request.job, dirty=False, guarded=self._scene.is_guarded)
        return [replace(request, job=replace(job, settings=way)) for way in ways]

    def _groups(self) -> Iterator[list[RunRequest]]:
        """Runs that should agree. The last of each is the one to trust."""
        scene = self._scene
        own, *twins = map(self._as_the_tool_runs, scene.requests)
        for request in (each for ways in (own, *twins) for each in ways):
            if scene.failure.signature and scene.failure.signature.kind == "variance":
                yield [replace(request, repeat=number) for number in range(_PASSES_OF_A_RACE)]
            yield [self._on(role, request) for role in scene.roles]
        yield from ([request, ways[0]] for ways in twins for request in own if request != ways[0])

    def _on(self, role: Role, request: RunRequest) -> RunRequest:
        backend = request.job.backend if request.job.backend == "cpu" else self._scene.engine(role).backend
        return replace(request, role=role, job=replace(request.job, backend=backend))

    def _scored(self, request: RunRequest) -> Figure:
        run = self._scene.trial.executor.apart(fresh=True).run(request)
        if isinstance(run, Run):
            return "nan" if run.trace.first_nonfinite() else run.trace.ppl
        if run.kind == "error":
            raise PplregError(run.cause)
        return {"crashed": "crashes", "hung": "hangs", "unsupported": "is refused"}[run.kind]

    def _printed(self, request: RunRequest, scored: Figure) -> Figure:
        if not (tool := self._scene.engine(request.role).build.tool("llama-perplexity")):
            return scored
        for _ in range(_PASSES_OF_A_RACE):  # on a busy machine, it may exit before its last line is printed
            ran = self._scene.run(request.role, request.job, [tool, *_words(request.job)])
            if found := re.findall(r"\[\d+\]-?(nan)|PPL = ([\d.]+) ", ran.output):
                return "nan" if found[-1][0] else float(found[-1][1])
            if ran.code != 0:
                return ran.death or "is refused"
        raise PplregError("llama-perplexity printed no perplexity")

    def _only_the_faulty_build_fails(self, group: list[RunRequest], figures: list[Figure]) -> bool:
        if any(each.role is Role.AGAINST for each in group):
            return isinstance(figures[-1], float)
        theirs = (self._on(Role.AGAINST, each) for each in group if self._scene.trial.against)
        return "is refused" not in figures and all(isinstance(self._scored(each), float) for each in theirs)

    def _gap(self, group: list[RunRequest], figures: list[Figure]) -> float:
        """How plainly the figures show a fault. 0 where they do not."""
        numbers = [each for each in figures if isinstance(each, float)]
        if len(numbers) < len(figures):
            return math.inf if self._only_the_faulty_build_fails(group, figures) else 0
        gap = math.log(max(numbers) / min(numbers))
        if group[-1].repeat:  # any difference between reruns is a fault
            return math.inf if len({f"{each:.4f}" for each in numbers}) > 1 else 0
        self.has_a_trace |= gap > _A_TRACE
        if gap < _LEAST:
            return 0
        noise = calibrate(self._scene.trial, group[-1])
        scatter = noise.floor.nll if isinstance(noise, Calibrated) and noise.floor else 0
        return gap if gap > _BEYOND_NOISE * scatter / math.sqrt(group[-1].tokens.ids.size / 2) else 0

    def findings(self) -> Iterator[tuple[float, Exhibit]]:
        self.write_text()
        for group in self._groups():
            with suppress(PplregError):
                if self._gap(group, figures := list(map(self._scored, group))):
                    figures = list(map(self._printed, group, figures))
                    if gap := self._gap(group, figures):
                        yield gap, self._told(group, figures)

    def _told(self, group: list[RunRequest], figures: list[Figure]) -> Exhibit:
        scene = self._scene
        lines = [scene.command(each.job, "llama-perplexity", *_words(each.job)) for each in group]
        commands = list(dict.fromkeys(lines))
        rows = [
            (
                f"{BUILDS[each.role]} build" + f", command {commands.index(line) + 1}" * (len(commands) > 1),
                figure if isinstance(figure, str) else f"PPL = {figure:.4f}",
            )
            for each, line, figure in zip(group, lines, figures, strict=True)
        ]
        lacking = dict.fromkeys(
            BUILDS[x.role] for x in group if not scene.engine(x.role).build.tool("llama-perplexity")
        )
        remark = (
            f"Built without that tool, and so run through libllama in the same way: {', '.join(lacking)}."
        )
        return Exhibit("With llama-perplexity", [*scene.preparation, *commands], rows, remark * bool(lacking))


def exhibit(scene: Scene) -> Exhibit | None:
    found: list[tuple[float, Exhibit, _Search]] = []
    for search in (_Search(scene, text) for text in _texts(scene)):
        for gap, shown in search.findings():
            if gap >= _PLAIN:
                return shown
            found.append((gap, shown, search))
        if not search.has_a_trace:
            break
    if not found:
        (scene.folder / TEXT).unlink()
        return None
    _, shown, search = max(found, key=lambda each: each[0])
    search.write_text()
    return shown
