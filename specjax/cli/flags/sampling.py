"""This module has the flags for the keywords that shape and end the output."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from specjax.inputs.files.text import read_text
from specjax.inputs.keywords import SAMPLING_KEYWORDS
from specjax.sampling.settings import OPTIONAL


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds a flag for each sampling keyword."""
    add = parser.add_argument_group("sampling and stopping (all off by default)").add_argument
    for name, declared in OPTIONAL.items():
        if declared.help:
            kind, metavar = (int, "N") if declared.dtype is np.int32 else (float, "X")
            add(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=declared.help)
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
    """Returns the sampling keywords that the flags set, with files and JSON read."""
    given = {name: getattr(arguments, name) for name in SAMPLING_KEYWORDS}
    if (schema := given["json_schema"]) is not None and not schema.lstrip().startswith("{"):
        given["json_schema"] = read_text(Path(schema))
    if given["logit_bias"] is not None:
        try:
            given["logit_bias"] = json.loads(given["logit_bias"])
        except ValueError as error:
            raise ValueError(f"--logit-bias is not valid JSON: {error}") from error
    return {name: value for name, value in given.items() if value is not None}
