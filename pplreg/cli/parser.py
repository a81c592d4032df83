"""The command line. It imports nothing heavy, so that --help is quick."""

import argparse
import re
import sys
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any

REPORTS = {
    "json": "the whole result, which `report` and `refresh --from` read",
    "markdown": "a summary for a pull request or a job",
    "junit": "JUnit XML",
    "html": "one self-contained page",
    "chunks_csv": "a row for each chunk",
    "tokens_csv": "a row for each token",
}


class _Joined(argparse.Action):
    """A flag that may be repeated, for a setting that takes a list with commas."""

    def __call__(self, _: Any, namespace: argparse.Namespace, value: Any, __: Any = None) -> None:
        setattr(namespace, self.dest, ",".join(filter(None, (getattr(namespace, self.dest), value))) or value)


def _switch(description: str, value: bool = True) -> dict[str, Any]:
    return {"action": "store_const", "const": value, "help": description}


# Each setting's flags, which are llama-perplexity's where it has them.
SETTING_FLAGS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "quantize": (("--quantize",), {"metavar": "TYPE", "help": "quantize the model first, as to Q4_K_M"}),
    "ctx_size": (("-c", "--ctx-size"), {"type": int, "metavar": "N", "help": "tokens in a chunk (512)"}),
    "batch_size": (("-b", "--batch-size"), {"type": int, "metavar": "N", "help": "tokens in a batch (2048)"}),
    "ubatch_size": (
        ("-ub", "--ubatch-size"),
        {"type": int, "metavar": "N", "help": "tokens in a graph (512)"},
    ),
    "gpu_layers": (
        ("-ngl", "--gpu-layers", "--n-gpu-layers"),
        {"metavar": "N", "help": "layers to offload (all)"},
    ),
    "flash_attn": (
        ("-fa", "--flash-attn"),
        {"nargs": "?", "const": "on", "metavar": "on|off|auto", "help": "flash attention (auto)"},
    ),
    "cache_type_k": (("-ctk", "--cache-type-k"), {"metavar": "TYPE", "help": "type of the K cache (f16)"}),
    "cache_type_v": (("-ctv", "--cache-type-v"), {"metavar": "TYPE", "help": "type of the V cache (f16)"}),
    "chunks": (
        ("--chunks",),
        {"type": int, "metavar": "N", "help": "chunks to score (score, compare: all; ladder: 16; else 4)"},
    ),
    "step": (("--step",), {"type": int, "metavar": "N", "help": "decode the scored half N tokens at a time"}),
    "ramp": (("--ramp",), _switch("let the steps grow from 1 token to N, again and again")),
    "kv_offload": (("-nkvo", "--no-kv-offload"), _switch("keep the cache on the host", False)),
    "op_offload": (("--no-op-offload",), _switch("run host layers on the host", False)),
    "repack": (("-nr", "--no-repack"), _switch("do not repack weights", False)),
    "imatrix": (("--imatrix",), {"metavar": "FILE", "help": "an importance matrix for --quantize"}),
    "lora": (("--lora",), {"metavar": "FILE", "help": "a LoRA adapter, or `generated`"}),
    "kv_unified": (("-kvu", "--kv-unified"), _switch("one cache for all sequences")),
    "swa_full": (("--swa-full",), _switch("a full-size cache for sliding layers")),
    "rope_scaling": (("--rope-scaling",), {"metavar": "none|linear|yarn", "help": "(the model's)"}),
    "rope_scale": (("--rope-scale",), {"type": float, "metavar": "N", "help": "stretch the context N times"}),
    "rope_freq_base": (("--rope-freq-base",), {"type": float, "metavar": "N", "help": "(the model's)"}),
    "yarn_orig_ctx": (("--yarn-orig-ctx",), {"type": int, "metavar": "N", "help": "(the model's)"}),
    "override_tensor": (
        ("-ot", "--override-tensor"),
        {
            "action": _Joined,
            "metavar": "PATTERN=BUFFER,...",
            "help": "keep these tensors on the CPU or the GPU",
        },
    ),
    "cpu_moe": (("-cmoe", "--cpu-moe"), _switch("keep the experts on the host")),
    "n_cpu_moe": (
        ("-ncmoe", "--n-cpu-moe"),
        {"type": int, "metavar": "N", "help": "those of the first N layers"},
    ),
    "override_kv": (
        ("--override-kv",),
        {"action": _Joined, "metavar": "KEY=TYPE:VALUE,...", "help": "replace the model's metadata"},
    ),
    "mmap": (("--no-mmap",), _switch("read the model into memory, and do not map it", False)),
    "parse_special": (("--parse-special",), _switch("read special tokens in the text, as of a chat format")),
    "tensor_split": (
        ("-ts", "--tensor-split"),
        {"metavar": "N,N,...", "help": "each GPU's share of the model"},
    ),
    "split_mode": (
        ("-sm", "--split-mode"),
        {"metavar": "none|layer|row|tensor", "help": "how to split the model over several GPUs (layer)"},
    ),
    "cache_op": (
        ("--cache-op",),
        {"metavar": "NAME", "help": "traffic; or shift, rewind, copy, restore or mixed"},
    ),
    "cache_sequence": (
        ("--cache-sequence",),
        {"type": int, "metavar": "N", "help": "the one it acts on (0)"},
    ),
    "traffic_seed": (("--traffic-seed",), {"type": int, "metavar": "N", "help": "chooses the traffic (0)"}),
    "traffic_events": (("--traffic-events",), {"metavar": "KIND,...", "help": "only these of its events"}),
    "cache_size": (("--cache-size",), {"type": int, "metavar": "N", "help": "room for each sequence (-c)"}),
}


class _WholeFlags(argparse.ArgumentParser):
    """Left alone, argparse reads -hf as -h and -f, and -d as -dev, whatever `allow_abbrev` says."""

    def _is_own(self, word: str) -> bool:
        return word != "--" and (word.startswith("-") or not self._subparsers)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        for word in takewhile(self._is_own, words):
            flag, equals, _ = ("-j=" if re.fullmatch(r"-j\d+", word) else word).partition("=")
            action = self._option_string_actions.get(flag)
            is_value = not word.startswith("-") or re.fullmatch(r"-(\d*\.?\d+)?", word)
            if not is_value and (not action or (equals and action.nargs == 0)):
                self.error(f"unrecognized arguments: {word}. `{self.prog} --help` lists the flags.")
        return super().parse_known_args(words, namespace)


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N, with I from 1 to N")
    return int(found[1]), int(found[2])


def _folder(text: str) -> Path:
    if not text:  # as from an unset shell variable, which must not quietly mean this folder
        raise argparse.ArgumentTypeError("it is empty. Give it a value, or drop it.")
    return Path(text)


def _counts(text: str) -> list[int]:
    if not re.fullmatch(r"\d+(,\d+)*", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is no list of numbers, such as 0,4096")
    return list(map(int, text.split(",")))


def _on_the_hub(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+/[\w.-]+(:[\w.-]+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not OWNER/REPO or OWNER/REPO:QUANT")
    return f"hf://{text}" + ":Q4_K_M" * (":" not in text)


def _model(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("one model")
    group.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a GGUF file, a safetensors folder, hf://owner/repo[@revision][/file.gguf] or generated://NAME",
    )
    group.add_argument("-m", "--model", dest="model_flag", metavar="MODEL", help="the same")
    group.add_argument(
        *("-hf", "--hf-repo"),
        dest="model_flag",
        type=_on_the_hub,
        metavar="OWNER/REPO[:QUANT]",
        help="a GGUF file of the Hugging Face hub, by its type (Q4_K_M)",
    )
    group.add_argument(
        "-f", "--file", dest="corpus", metavar="TEXT", help="a text file, `wikitext-2` or `sample`"
    )
    group.add_argument("-t", "--threads", type=int, metavar="N", help="CPU threads (one for each core)")
    for name, (flags, keywords) in SETTING_FLAGS.items():
        group.add_argument(*flags, dest=name, **keywords)


def _suite(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a suite")
    group.add_argument("--suite", metavar="NAME|FILE", help="default, full, or a TOML file")
    group.add_argument(
        "-k",
        dest="select",
        action="append",
        metavar="PATTERN",
        help="a case's id, a glob, or part of an id; may be repeated",
    )
    group.add_argument(
        "--skip", action="append", metavar="PATTERN", help="leave these cases out; may be repeated"
    )
    group.add_argument("--shard", type=_shard, metavar="I/N", help="run the Ith of N parts")


def _engine(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the engine")
    group.add_argument(
        "--engine",
        metavar="DIR",
        help="a llama.cpp checkout, build folder or install prefix (PPLREG_ENGINE, else the bundled one)",
    )
    group.add_argument("--headers", type=_folder, metavar="DIR", help="its headers, if they are elsewhere")
    group.add_argument("--build", action="store_true", help="build it first, outside its tree")
    group.add_argument(
        "--backend",
        type=str.lower,
        default="auto",
        metavar="NAME",
        help="auto, cpu, cuda, metal, vulkan, ...",
    )
    group.add_argument(
        "-dev", "--device", metavar="A,B,...", help="the GPUs to use, as `doctor` names them, or `none`"
    )
    group.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="without progress, before it counts as hung (120)"
    )
    group.add_argument("--strict", action="store_true", help="forbid every fallback")


def _baselines(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--baselines",
        type=_folder,
        default=Path("baselines"),
        metavar="DIR",
        help="where baselines are kept (./baselines)",
    )


def _against(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--against",
        metavar="DIR|REF",
        help="a second engine, `bundled`, or a git ref of the engine's checkout, in place of baselines",
    )
    parser.add_argument(
        "--no-merge-base",
        dest="merge_base",
        action="store_false",
        help="take that ref itself, and not its merge base with HEAD",
    )


def _jobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-j", "--jobs", type=int, metavar="N", help="how many cases run at once (as cores and memory allow)"
    )


def _reports(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reports")
    for name, description in REPORTS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=Path, metavar="FILE", help=description)
    group.add_argument("-v", "--verbose", action="store_true", help="show every case and all its evidence")
    group.add_argument(
        "--annotations", action="store_true", help="print a GitHub annotation for each failing case"
    )


def make_parser() -> argparse.ArgumentParser:
    parser = _WholeFlags(
        prog="pplreg",
        description="A perplexity regression gate for llama.cpp kernels.",
        epilog="exit codes: 0 passed, 1 failed, 2 wrong command line or suite, 125 could not measure",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print pplreg's version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", prog="pplreg")

    def command(name: str, summary: str, *groups: Any) -> argparse.ArgumentParser:
        usage = (
            f"pplreg {name} {'[MODEL] ' if _model in groups else ''}[options]" if _engine in groups else None
        )
        added = commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        for add in groups:
            add(added)
        return added

    running = (_suite, _model, _engine, _reports)
    check = command(
        "check",
        "run a suite against its baselines, and rerun it for variance",
        *running,
        _baselines,
        _against,
        _jobs,
    )
    check.add_argument(
        "--quick",
        action="store_true",
        help="judge only the fewest cases that run the change; a partial verdict",
    )
    check.add_argument(
        "--op", action="append", metavar="NAME", help="only the cases that run this op; may be repeated"
    )
    check.add_argument(
        "--sanitize", action="store_true", help="run every case under the sanitizers, not only the change's"
    )
    check.add_argument("--exact", action="store_true", help="demand the same bits, as for a refactoring")
    check.add_argument("--fail-fast", action="store_true", help="stop at the first failing case")
    check.add_argument("--allow-untested", action="store_true", help="pass even if no changed kernel ran")
    check.add_argument("--require-coverage", action="store_true", help="demand that every changed line ran")
    check.add_argument(
        "--calibrate",
        action="store_true",
        help="measure noise floors too, so that `refresh --from` can accept the result",
    )

    refresh = command("refresh", "record baselines", *running, _baselines, _jobs)
    refresh.add_argument(
        "--from",
        dest="results",
        type=Path,
        nargs="+",
        metavar="RESULT",
        help="accept a saved result, or all its shards, in place of running",
    )

    refresh.add_argument(
        "--accept-failures", action="store_true", help="record failing cases too, as inherited from now on"
    )
    command("score", "one perplexity, with llama-perplexity's flags and numbers", _model, _engine, _reports)

    variance = command("variance", "hunt rare nondeterminism and hangs", *running)
    variance.add_argument("--runs", type=int, metavar="N", help="passes for each case (20)")
    variance.add_argument("--duration", type=float, metavar="SECONDS", help="time for all cases together")
    variance.add_argument(
        "--load",
        type=int,
        nargs="?",
        const=1,
        default=0,
        metavar="N",
        help="keep N other processes busy meanwhile",
    )
    variance.add_argument("--vary-threads", action="store_true", help="use other thread counts too")
    variance.add_argument("--fail-fast", action="store_true", help="stop after the first failing case")

    locate = command("locate", "name the op behind a difference", *running, _baselines, _against, _jobs)
    locate.add_argument(
        "--budget",
        "--duration",
        type=float,
        metavar="SECONDS",
        help="how long to search (90; 45 on a large model)",
    )

    explore = command(
        "explore",
        "search generated cases for one that fails, and shrink it",
        _engine,
        _reports,
        _against,
        _jobs,
    )
    explore.add_argument("--duration", type=float, metavar="SECONDS", help="how long to draw cases (600)")
    explore.add_argument(
        "--seed", type=int, metavar="N", help="the same seed gives the same draws (a random one)"
    )
    explore.add_argument("--shard", type=_shard, metavar="I/N", help="take the Ith of every N draws")
    explore.add_argument(
        "-o", "--output", type=_folder, metavar="DIR", help="for the findings (./pplreg-findings)"
    )
    explore.add_argument("--fail-fast", action="store_true", help="stop at the first new finding")

    speed = command(
        "speed", "the speed of two builds, as a ratio with an interval", _model, _engine, _reports, _against
    )
    speed.add_argument(
        *("-d", "--depth"),
        type=_counts,
        action="extend",
        metavar="N,...",
        help="time with so many tokens already in the cache (0)",
    )
    speed.add_argument("--op", action="append", metavar="NAME", help="time this op by itself too")
    speed.add_argument("--duration", type=float, metavar="SECONDS", help="how long to time (60)")
    speed.add_argument(
        "--max-slowdown", type=float, metavar="PERCENT", help="fail if anything takes this much longer"
    )

    compare = command(
        "compare",
        "KL divergence of files from the first, or of one build from another",
        _model,
        _engine,
        _reports,
        _against,
    )
    compare.usage = "pplreg compare MODEL [OTHER ...] [options]"
    compare.add_argument("others", nargs="*", metavar="OTHER", help="the models to hold against MODEL")
    limits = compare.add_argument_group("limits, beyond which it exits 1")
    limits.add_argument("--max-kl", type=float, metavar="NATS", help="of the mean divergence")
    limits.add_argument("--max-kl-p99", type=float, metavar="NATS", help="of its 99th percentile")
    limits.add_argument("--max-ppl-change", type=float, metavar="PERCENT", help="of perplexity, either way")
    limits.add_argument(
        "--min-same-top", type=float, metavar="PERCENT", help="of tokens with the same top token"
    )

    ladder = command("ladder", "compare the precisions of a model", _model, _engine, _reports)
    ladder.add_argument("--types", metavar="A,B,...", help="F32,BF16,F16,Q8_0,Q6_K,Q4_K_M,Q4_0")

    repro = command("repro", "shrink a saved failure into files that need no pplreg", _engine, _against)
    repro.usage = "pplreg repro RESULT [options]"
    repro.add_argument("result", type=Path, metavar="RESULT", help="a file that --json wrote")
    repro.add_argument("-k", dest="select", action="append", metavar="PATTERN", help="which failing case")
    repro.add_argument("-o", "--output", type=_folder, metavar="DIR", help="(./pplreg-repro)")

    report = command("report", "render and merge saved results", _reports)
    report.add_argument("results", type=Path, nargs="+", metavar="RESULT", help="files that --json wrote")

    command(
        "doctor",
        "show the engine, its devices, the caches, and what is missing",
        _engine,
        _baselines,
        _against,
    )

    command("list", "the cases of a suite, and what each is there for", _suite)

    cache = command("cache", "the cache's size by kind, and its clean-up")
    cache.add_argument(
        "--prune", action="store_true", help="delete leftovers, and the least recently used beyond the limit"
    )
    cache.add_argument("--limit", metavar="GB", help="for this once (PPLREG_CACHE_LIMIT, else 20)")

    init = command("init", "start a suite for your own models")
    init.add_argument("models", nargs="+", metavar="MODEL")
    init.add_argument(
        "-o", "--output", type=Path, default=Path("pplreg.toml"), metavar="FILE", help="(pplreg.toml)"
    )
    init.add_argument("--quantize", metavar="TYPE", help="quantize each model first")
    return parser
