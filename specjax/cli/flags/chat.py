"""This module has the flags for finding prompts in a file and applying the chat template."""

import argparse
import json
from pathlib import Path
from typing import Any

from specjax.inputs.chat import ChatOptions
from specjax.inputs.files import errors_naming
from specjax.inputs.files.text import read_text


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds `--prompt-key` and the chat template's flags to a command."""
    add = parser.add_argument_group("prompts and the chat template").add_argument
    add("--prompt-key", metavar="KEY", help="the key or column of --prompts that holds the prompt")
    add("--no-chat", action="store_true", help="skip the checkpoint's chat template")
    add(
        "--chat-template-kwargs",
        metavar="JSON",
        help='its variables, as in {"enable_thinking": false}, or a file of them',
    )
    add("--tools", metavar="JSON", help="a list of the tools' JSON schemas, or a file of them")


def keywords(a: argparse.Namespace) -> dict[str, Any]:
    """Returns the checked `chat`, `chat_template_kwargs` and `tools` that the flags give."""
    if a.prompt_key is not None and a.prompts is None:
        raise ValueError("--prompt-key needs --prompts")
    variables = _json("--chat-template-kwargs", a.chat_template_kwargs)
    return vars(ChatOptions(not a.no_chat, variables, _json("--tools", a.tools)))


def _json(flag: str, text: str | None) -> Any:
    if text is None:
        return None
    if not text.lstrip().startswith(("{", "[")):
        with errors_naming(path := Path(text)):
            text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{flag} is not valid JSON: {error}") from error
