"""Questions as the target's tokens: a later turn, or a prompt made to a given length."""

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
    """The conversation after so many answers. Without a chat template it is plain text."""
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
    """Each prompt loses its start, or gains the others' text before it, to have this length.

    What a template puts around a message stays whole.
    """
    head, tail = _wrapping(card, chat)
    bodies = []
    for tokens in prompts:
        first = _shared(tokens, head)
        bodies.append((first, len(tokens) - _shared(tokens[first:][::-1], tail[::-1])))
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


def _wrapping(card: Card, chat: ChatOptions) -> tuple[list[int], list[int]]:
    """The tokens before and after any prompt's own."""
    try:
        one, other = encode_all(card, ["a", "Z"], chat=chat)
    except ValueError:  # it has no tokenizer
        return [], [] if card.decoder_start_id is None else [card.decoder_start_id]
    return one[: _shared(one, other)], one[len(one) - _shared(one[::-1], other[::-1]) :]


def _shared(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))
