"""The flags for the keywords that shape and end the output."""

import argparse
import json
from pathlib import Path
from typing import Any

from specjax.inputs.files.text import read_text
from specjax.inputs.keywords import Sampling

_NUMBERS = {
    "top_k": (int, "keep the N likeliest tokens"),
    "top_p": (float, "keep the likeliest tokens up to this mass"),
    "min_p": (float, "drop tokens below this share of the likeliest one's probability"),
    "repetition_penalty": (float, "divide the logits of tokens in the text by this"),
    "presence_penalty": (float, "subtract this from tokens in the output"),
    "frequency_penalty": (float, "subtract this for each time in the output"),
    "no_repeat_ngram_size": (int, "let no run of N tokens occur twice"),
    "min_new_tokens": (int, "ban stop tokens until there are N"),
    "draft_temperature": (float, "the draft's own"),
    "draft_top_k": (int, "the draft's own"),
    "draft_top_p": (float, "the draft's own"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling and stopping (all off by default)").add_argument
    for name, (kind, meaning) in _NUMBERS.items():
        metavar = "N" if kind is int else "X"
        add(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=meaning)
    add("--logit-bias", metavar="JSON", help='token ids and what to add, as in {"13": -5}')
    add(
        "--stop",
        metavar="TEXT",
        action="append",
        help="may be repeated; a newline is $'\\n' in bash",
    )
    add("--stop-token-ids", metavar="ID", type=int, action="extend", nargs="+", help="besides EOS")
    add("--json-schema", metavar="FILE", help="a file, or the schema itself")
    add("--regex", metavar="PATTERN", help="what the whole output must match")


def keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in Sampling.__annotations__}
    if (schema := given["json_schema"]) is not None and not schema.lstrip().startswith("{"):
        given["json_schema"] = read_text(Path(schema))
    if given["logit_bias"] is not None:
        try:
            given["logit_bias"] = json.loads(given["logit_bias"])
        except ValueError as error:
            raise ValueError(f"--logit-bias is not valid JSON: {error}") from error
    return {name: value for name, value in given.items() if value is not None}
