"""Renders a chat template as transformers does, in Jinja's sandbox: it comes from a checkpoint."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox


def render(
    template: str,
    messages: Sequence[Mapping[str, Any]],
    special_tokens: Mapping[str, str],
    finished: bool = False,
) -> str:
    context = {
        "messages": messages,
        "add_generation_prompt": not finished,
        "tools": None,
        "documents": None,
    }
    try:
        return _compile(template).render({**special_tokens, **context})
    except Exception as error:  # a template's expressions can raise anything
        raise ValueError(f"the chat template failed: {error}") from error


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    helpers = {
        "raise_exception": _refuse,
        "strftime_now": lambda pattern: datetime.datetime.now().strftime(pattern),
    }
    return environment.from_string(template, globals=helpers)
