"""A finding of `explore`, as Markdown to paste into an issue of llama.cpp."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from pplreg.core.case import Case
from pplreg.core.exploration import Discovery
from pplreg.core.outcomes import Outcome
from pplreg.core.result import CaseResult, Result, Verdict
from pplreg.core.settings import Settings
from pplreg.report import figures, outline
from pplreg.report.markdown import block, code

_VALUES = {
    "gpu_layers": "-ngl",
    "cache_type_k": "-ctk",
    "cache_type_v": "-ctv",
    "rope_scaling": "--rope-scaling",
    "rope_scale": "--rope-scale",
    "yarn_orig_ctx": "--yarn-orig-ctx",
}
_SWITCHES = {
    "repack": "--no-repack",
    "kv_offload": "-nkvo",
    "op_offload": "--no-op-offload",
    "kv_unified": "-kvu",
    "swa_full": "--swa-full",
    "cpu_moe": "--cpu-moe",
}


_CAUSES = {
    "hang": "the engine hangs",
    "nonfinite": "the logits hold a NaN or an infinity",
    "hazard": "a sanitizer reports a kernel",
    "variance": "a rerun gives other bits",
}


def cause_of(failure: Outcome) -> str:
    if not (signature := failure.signature):
        return "the engine refuses what the other build runs"
    if signature.kind == "crash":
        return f"the engine aborts: {signature.assertion or signature.signal or 'it gives up'}"
    if signature.kind == "disagreement":
        return f"it disagrees with its {failure.twin} twin"
    if signature.op:
        return f"{signature.op} is wrong"
    return _CAUSES.get(signature.kind, "the logits differ from the other build's")


def _command(case: Case, settings: Settings, text: str, *more: str) -> str:
    """llama-perplexity wants two chunks at least."""
    words = ["llama-perplexity", "-m", f"{case.id}.gguf", "-f", text, "-c", settings.ctx_size]
    words += ["-b", settings.batch_size, "-ub", settings.ubatch_size]
    words += ["--chunks", max(2, settings.sequences), "-t", settings.threads, "-fa", settings.flash_attn]
    unusual = [name for name, value in vars(settings).items() if value != getattr(Settings, name)]
    words += [
        word for name in unusual if name in _VALUES for word in (_VALUES[name], getattr(settings, name))
    ]
    words += [_SWITCHES[name] for name in unusual if name in _SWITCHES]
    words += ["--lora", f"{case.id}.lora.gguf"] if case.lora else []
    return shlex.join(map(str, [*words, *more]))


def _twin_command(case: Case, twin: str, text: str) -> str | None:
    own = case.settings
    others = {
        "whole-chunk": own.whole_chunk(),
        "flash-attn": replace(own, flash_attn="on") if own.flash_attn == "off" else None,
        "alone": replace(own, batch_size=own.ctx_size),
        "ubatches": replace(own, ubatch_size=Settings.ubatch_size),
        "repack": replace(own, repack=False),
        "threads": replace(own, threads=1 if own.threads != 1 else 5),
    }
    if twin == "flash-attn" and own.flash_attn != "off":
        others[twin] = replace(own, flash_attn="off")
    if twin == "cpu":
        return _command(case, own, text, "--device", "none")
    return _command(case, settings, text) if (settings := others.get(twin)) else None


def with_llama_cpp(case: Case, record: CaseResult, text: str, twin: str | None) -> Sequence[str]:
    """How llama.cpp's own tool shows the failure. `twin` is the one that it was seen with."""
    if case.settings.cache_op:
        return ["llama-perplexity does not edit its cache, so it cannot show this."]
    if case.settings.cache_size:
        return ["llama-perplexity has no room to spare in its cache, so it cannot show this."]
    if case.settings.step:
        return ["llama-perplexity does not decode in steps, and small batches were not seen to show this."]
    own = _command(case, case.settings, text)
    failing = _twin_command(case, twin, text) if twin else own
    if failing and record.verdict in (Verdict.CRASHED, Verdict.HUNG, Verdict.NONFINITE):
        return ["This runs the same model and settings without pplreg:", block([failing], "sh")]
    if record.verdict is Verdict.NONDETERMINISTIC:
        return ["This should print the same perplexity each time that it is run:", block([own], "sh")]
    twins = (_twin_command(case, each.twin, text) for each in record.parity if each.comparison.failed)
    if other := next(filter(None, twins), None):
        return ["These two should give nearly the same perplexity:", block([own, other], "sh")]
    if record.comparison and record.comparison.failed:
        return ["The two builds should give nearly the same perplexity here:", block([own], "sh")]
    return ["No pair of llama-perplexity's flags was seen to show this. The same run is:", block([own], "sh")]


def render(
    run: Result,
    found: Discovery,
    case: Case,
    record: CaseResult,
    commands: Sequence[str],
    replay: Sequence[str],
) -> str:
    culprits = Result(command="check", suite=case.id, culprits=record.culprits or [])
    parts = [
        f"## {code(found.cause)}",
        f"Seen with {code(figures.heading(run))}.",
        f"It takes {code(found.trigger)}. The model {code(f'{case.id}.gguf')} has random "
        f"weights, and is made by {code(case.model)}{f' in {case.quantize}' if case.quantize else ''}.",
        block([*outline.culprit_lines(culprits), *outline.findings(record), *record.log[-4:]]),
        *commands,
        "To replay it, and to look inside:",
        block(replay, "sh"),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
