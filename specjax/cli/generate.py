"""`specjax generate`."""

import argparse
import collections
import contextlib
import dataclasses
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from specjax.batch.profiling import Clock
from specjax.cli import terminal
from specjax.cli.flags import chat, methods, models, sampling
from specjax.decoder.decoder import Decoder
from specjax.decoder.layouts import LAYOUTS
from specjax.decoder.method import method_for
from specjax.drafters.by_name import NAMES, is_name, kind_for
from specjax.errors import NoTokenAllowed
from specjax.generation import api
from specjax.generation.progress import counting
from specjax.generation.results import Result, Stats
from specjax.generation.scheduler import Run, Update, in_order
from specjax.inputs.chat import ChatOptions
from specjax.inputs.files import place, read_numbered
from specjax.inputs.requests import make_requests
from specjax.rules import RULES
from specjax.sampling.settings import Request
from specjax.support.validation import MAX_K, integer
from specjax_models.checkpoints.loading import Checkpoint

JSON_FORMAT_VERSION = 1

_COUNTS = ("new_tokens", "rounds", "proposed", "accepted")


def add_command(commands: Any) -> None:
    summary = "continue prompts as the target alone would, with a draft model to speed it up"
    parser = commands.add_parser("generate", help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run, error_status=1)
    defaults = api.generate.__kwdefaults__ or {}

    def setting(flag: str, kind: type, metavar: str, meaning: str) -> None:
        default = defaults[flag.removeprefix("--").replace("-", "_")]
        parser.add_argument(
            flag, type=kind, metavar=metavar, default=default, help=f"{meaning} (default {default})"
        )

    add = parser.add_argument
    models.add_flags(parser, required=True)
    add(
        "--draft",
        metavar="ID",
        action="append",
        default=[],
        help=f"a smaller model, a trained drafter, or {', '.join(NAMES)}; of several, the first "
        "with a proposal wins",
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="one prompt, whose text is streamed")
    source.add_argument("--prompts", metavar="FILE", type=Path, help="JSON, a table or text")
    methods.add_flags(parser)
    add("--rule", choices=RULES, default=defaults["rule"], metavar="NAME", help="%(choices)s")
    setting("--max-new-tokens", int, "N", "the most tokens for each prompt")
    setting("--temperature", float, "T", "0 is greedy")
    setting("--seed", int, "S", "for sampling")
    setting("--n", int, "N", "samples of each prompt")
    setting("--batch-size", int, "N", "prompts in flight")
    add("--layout", choices=LAYOUTS, default=defaults["layout"], metavar="NAME", help="%(choices)s")
    add("--trace", action="store_true", help="show each round's drafts and their verdicts")
    add("--profile", action="store_true", help="time drafting, verifying and the rest apart")
    add("--json", action="store_true", help="print one JSON object per result and nothing else")
    add("--logprobs", action="store_true", help="put each token's log-probabilities in the JSON")
    chat.add_flags(parser)
    sampling.add_flags(parser)


def run(a: argparse.Namespace) -> int:
    decoder, requests = _prepare(a)
    streaming = len(requests) == a.n == 1 and not a.json
    flags = {"logprobs": a.logprobs, "profile": a.profile, "streaming": streaming}
    decoding = Run(decoder, requests, batch_size=a.batch_size, **flags)
    totals: collections.Counter[str] = collections.Counter()

    def write(index: int, result: Result) -> None:
        if a.json:
            terminal.write(_json(result, divmod(index, a.n), a.trace) + "\n")
        else:
            terminal.write("\n" if streaming else f"[{index + 1}] {result.text}\n\n")
        if a.trace and not a.json:
            terminal.show(result.trace)
        totals.update({name: getattr(result.stats, name) for name in _COUNTS})

    updates = counting(decoding, decoding.total, show=not sys.stdout.isatty())
    early: dict[int, Result] = {}
    try:
        with contextlib.closing(updates):
            for index, result in in_order(map(_echo, updates) if streaming else updates, early):
                write(index, result)
    except (KeyboardInterrupt, FloatingPointError, NoTokenAllowed):
        for index in sorted(early):  # they were waiting for one that will now never finish
            write(index, early[index])
        raise
    summary = _summary(totals, decoding.clock, decoder.target.backend.name)
    print(summary + _caveats(decoder, a), file=sys.stderr)
    return 0


def _echo(update: Update) -> Update:
    terminal.write(update.text)
    return update


def _prepare(a: argparse.Namespace) -> tuple[Decoder, list[Request]]:
    """Checks everything that can be checked before any weights are downloaded or read."""
    integer("batch_size", a.batch_size, minimum=1)
    if a.logprobs and not a.json:
        raise ValueError("--logprobs needs --json")
    template = ChatOptions(**chat.keywords(a))
    how, small = models.options(a, a.draft)
    numbered = [(0, a.prompt)] if a.prompts is None else read_numbered(a.prompts, a.prompt_key)
    labels = a.prompts and [place(a.prompts, line) for line, _ in numbered]
    options = {name: getattr(a, name) for name in ("max_new_tokens", "temperature", "seed", "n")}
    options |= {"k": MAX_K, **sampling.keywords(a)}  # the decoder cuts it to size
    target, prompts = Checkpoint(a.target, a.revision), [prompt for _, prompt in numbered]
    requests = make_requests(target.card, prompts, options, chat=template, labels=labels)
    found = [d if is_name(d) else methods.find_draft(d, a.draft_revision, small) for d in a.draft]
    choices: dict[str, Any] = {"k": methods.k(a.k), "tree": methods.tree(a.tree), "rule": a.rule}
    unloaded = [
        kind_for(target.card, d.card)(cast(Any, d)) if isinstance(d, Checkpoint) else d
        for d in found
    ]
    method_for(target.card, unloaded or None, **choices)  # it reads no more than the cards

    drafts = [d.load(small) if isinstance(d, Checkpoint) else d for d in found]
    return Decoder(target.load(how), draft=drafts or None, layout=a.layout, **choices), requests


def _json(result: Result, place: tuple[int, int], with_trace: bool) -> str:
    derived = [name for name, member in vars(Stats).items() if isinstance(member, property)]
    stats = dataclasses.asdict(result.stats) | {key: getattr(result.stats, key) for key in derived}
    fields = ("text", "tokens", "finish_reason", "stop_reason", "exact", "drafter")
    record = {name: getattr(result, name) for name in fields}
    if result.logprobs is not None:
        record |= {"logprobs": result.logprobs, "sampling_logprobs": result.sampling_logprobs}
    record["prompt_index"], record["sample_index"] = place
    record |= {"stats": stats, "manifest": result.manifest.to_dict()}
    if with_trace:
        record["trace"] = [dataclasses.asdict(round_) for round_ in result.trace]
    return json.dumps({**record, "format_version": JSON_FORMAT_VERSION})


def _caveats(decoder: Decoder, a: argparse.Namespace) -> str:
    label = decoder.drafter.label(a.temperature == 0)
    lines = [] if label in ("none", "model") else [f"drafter: {label}"]
    if not decoder.rule.exact:
        lines.append(f"inexact: the {a.rule} rule changes the target's distribution")
    return "".join(f"\n{line}" for line in lines)


def _summary(totals: Mapping[str, int], clock: Clock, backend: str) -> str:
    tokens, rounds, proposed, accepted = (totals[name] for name in _COUNTS)
    acceptance = f"{accepted / proposed:.0%}" if proposed else "n/a"
    line = (
        f"{tokens} tokens, {tokens / (clock.seconds or 1):.1f} tokens/s, "
        f"{tokens / (rounds or 1):.2f} tokens/round, acceptance {acceptance} "
        f"({backend}; {clock.compile_seconds:.1f} s of compilation left out)"
    )
    if clock.profile:
        line += "\n" + ", ".join(f"{name} {t:.2f} s" for name, t in vars(clock.profile).items())
    return line
