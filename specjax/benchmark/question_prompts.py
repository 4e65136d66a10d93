"""This module builds prompts from questions: a later turn, or a prompt of a given length."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from specjax.benchmark.questions import Question
from specjax.inputs.chat import ChatOptions, ChatPrompt
from specjax.inputs.prompts import Prompt, encode_all
from specjax_models import Card


def later_turn(
    card: Card, question: Question, answers: Sequence[str], *, chat: ChatOptions
) -> Prompt:
    """Returns the conversation so far: the prompt, and each answer with the follow-up after it.

    Without a chat template, it is plain text with blank lines between the turns.
    """
    prompt: Any = question.prompt
    exchanges = list(zip(answers, question.follow_ups, strict=False))
    if not chat.wraps(prompt, card.tokenizer):
        return "\n\n".join([prompt, *itertools.chain(*exchanges)])
    first = prompt if isinstance(prompt, ChatPrompt) else ChatPrompt(prompt)
    messages = list(first.messages)
    for answer, turn in exchanges:
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": turn}]
    return dataclasses.replace(first, prompt=messages, system=None)


def resized(
    card: Card, prompts: Sequence[Sequence[int]], length: int, *, chat: ChatOptions
) -> list[list[int]]:
    """Returns the prompts cut or padded to exactly `length` tokens.

    A long prompt loses its start, and a short one gets the other prompts' text before it. The
    tokens that a chat template puts around the message stay whole.
    """
    head, tail = _template_tokens(card, chat)
    bodies = []
    for tokens in prompts:
        first = _common_prefix(tokens, head)
        bodies.append((first, len(tokens) - _common_prefix(tokens[first:][::-1], tail[::-1])))
    found = []
    for index, (tokens, (first, end)) in enumerate(zip(prompts, bodies, strict=True)):
        if (room := length - (len(tokens) - (end - first))) < 1:
            raise ValueError(
                f"a context of {length} tokens leaves no room inside the prompt's template, which "
                f"takes {length - room}"
            )
        others = [*range(index + 1, len(prompts)), *range(index + 1)]
        filler = itertools.cycle(t for i in others for t in prompts[i][slice(*bodies[i])])
        body = [*itertools.islice(filler, max(0, room - (end - first))), *tokens[first:end]]
        found.append([*tokens[:first], *body[-room:], *tokens[end:]])
    return found


def _template_tokens(card: Card, chat: ChatOptions) -> tuple[list[int], list[int]]:
    """Returns the tokens that encoding puts before any prompt's own, and those after."""
    try:
        one, other = encode_all(card, ["a", "Z"], chat=chat)
    except ValueError:  # the target has no tokenizer
        return [], [] if card.decoder_start_id is None else [card.decoder_start_id]
    return one[: _common_prefix(one, other)], one[
        len(one) - _common_prefix(one[::-1], other[::-1]) :
    ]


def _common_prefix(one: Sequence[int], other: Sequence[int]) -> int:
    """Returns the number of leading tokens that two sequences share."""
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))
