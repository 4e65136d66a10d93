"""`specjax generate`."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specjax import generation
from specjax.arguments import integer
from specjax.cli import terminal
from specjax.cli.prompt_file import read_prompts
from specjax.decoder import Decoder
from specjax.drafters.model import check_token_mapping
from specjax.layouts import LAYOUTS
from specjax.requests import Options, Request, make_requests
from specjax.results import Result, Stats, text_of
from specjax.state import State
from specjax_models import backends, loading

JSON_FORMAT_VERSION = 1


def add_command(commands: Any) -> None:
    summary = "continue prompts as the target alone would, with a draft model to speed it up"
    parser = commands.add_parser("generate", help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run, error_status=1)
    defaults = generation.generate.__kwdefaults__ or {}

    def setting(flag: str, kind: type, metavar: str, meaning: str) -> None:
        default = defaults[flag.removeprefix("--").replace("-", "_")]
        parser.add_argument(
            flag, type=kind, metavar=metavar, default=default, help=f"{meaning} (default {default})"
        )

    add = parser.add_argument
    add("--target", required=True, metavar="ID", help="a hub id or a folder")
    add("--draft", metavar="ID", help="a smaller model with the same tokenizer (default: none)")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="one prompt, whose text is streamed")
    source.add_argument("--prompts", metavar="FILE", type=Path, help="a .jsonl or .txt file")
    setting("--k", int, "N", "drafts per round")
    setting("--max-new-tokens", int, "N", "the most tokens for each prompt")
    setting("--temperature", float, "T", "0 is greedy")
    setting("--seed", int, "S", "for sampling")
    setting("--batch-size", int, "N", "prompts in flight")
    add("--layout", choices=LAYOUTS, default=defaults["layout"], metavar="NAME", help="%(choices)s")
    add("--no-chat", action="store_true", help="skip the checkpoint's chat template")
    add("--dtype", choices=loading.DTYPES, help="of the weights (default: each checkpoint's)")
    add("--quantize-draft", choices=loading.QUANTIZATIONS, help="faster, and still exact")
    add("--backend", choices=backends.NAMES, default="auto", metavar="NAME", help="%(choices)s")
    add("--revision", metavar="REV", help="the target's branch, tag or commit on the hub")
    add("--draft-revision", metavar="REV", help="the draft's")
    add("--trace", action="store_true", help="show each round's drafts and their verdicts")
    add("--profile", action="store_true", help="time drafting, verifying and the rest apart")
    add("--json", action="store_true", help="print one JSON object per prompt and nothing else")


def run(arguments: argparse.Namespace) -> int:
    decoder, requests = _prepare(arguments)
    card, text = decoder.target.card, terminal.GrowingText()
    streaming = len(requests) == 1 and not arguments.json

    def stream(state: State) -> None:
        text.update(text_of(card, state.output()[0]))

    options = {"profile": arguments.profile, "on_round": stream if streaming else None}
    batches: list[list[Stats]] = []
    for results in generation.run(decoder, requests, arguments.batch_size, **options):
        for index, result in enumerate(results, start=len(batches) * arguments.batch_size + 1):
            if arguments.json:
                terminal.write(_json(result, arguments.trace) + "\n")
            elif streaming:
                text.update(result.text + "\n", final=True)
            else:
                terminal.write(f"[{index}] {result.text}\n\n")
            if arguments.trace and not arguments.json:
                terminal.show(result.trace)
        batches.append([result.stats for result in results])
    print(_summary(batches, decoder.target.backend.name), file=sys.stderr)
    return 0


def _prepare(a: argparse.Namespace) -> tuple[Decoder, list[Request]]:
    """Checks everything that can be checked before any weights are downloaded or read."""
    integer("batch_size", a.batch_size, minimum=1)
    if a.draft is None and (a.quantize_draft or a.draft_revision):
        raise ValueError("--quantize-draft and --draft-revision need a --draft")
    prompts = [a.prompt] if a.prompts is None else read_prompts(a.prompts)
    options = Options(
        k=a.k,
        max_new_tokens=a.max_new_tokens,
        temperature=a.temperature,
        seed=a.seed,
        chat=not a.no_chat,
    )
    target = loading.Checkpoint(a.target, a.revision)
    requests = make_requests(target.card, prompts, options)
    draft = None if a.draft is None else loading.Checkpoint(a.draft, a.draft_revision)
    if draft:
        check_token_mapping(target.card, draft.card)

    shared = {"dtype": a.dtype, "backend": a.backend, "progress": True}
    decoder = Decoder(
        target.load(quantize=None, **shared),
        draft=draft.load(quantize=a.quantize_draft, **shared) if draft else None,
        k=a.k,
        layout=a.layout,
    )
    return decoder, requests


def _json(result: Result, with_trace: bool) -> str:
    derived = [name for name, member in vars(Stats).items() if isinstance(member, property)]
    stats = dataclasses.asdict(result.stats) | {key: getattr(result.stats, key) for key in derived}
    record = {name: getattr(result, name) for name in ("text", "tokens", "finish_reason")}
    record |= {"stats": stats, "manifest": result.manifest.to_dict()}
    if with_trace:
        record["trace"] = [dataclasses.asdict(round_) for round_ in result.trace]
    return json.dumps({**record, "format_version": JSON_FORMAT_VERSION})


def _summary(batches: Sequence[Sequence[Stats]], backend: str) -> str:
    tokens, rounds, proposed, accepted = (
        sum(getattr(stats, name) for batch in batches for stats in batch)
        for name in ("new_tokens", "rounds", "proposed", "accepted")
    )
    timed = [batch[0] for batch in batches]  # the rows of a batch share its times
    seconds, compiling = sum(s.seconds for s in timed), sum(s.compile_seconds for s in timed)
    acceptance = f"{accepted / proposed:.0%}" if proposed else "n/a"
    line = (
        f"{tokens} tokens, {tokens / (seconds or 1):.1f} tokens/s, "
        f"{tokens / (rounds or 1):.2f} tokens/round, acceptance {acceptance} "
        f"({backend}; {compiling:.1f} s of compilation left out)"
    )
    if profiles := [dataclasses.asdict(stats.profile) for stats in timed if stats.profile]:
        line += "\n" + ", ".join(f"{n} {sum(p[n] for p in profiles):.2f} s" for n in profiles[0])
    return line
