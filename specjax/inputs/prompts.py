"""This module turns what users give as prompts into token ids that the target can continue."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from specjax.inputs.chat import ChatOptions, ChatPrompt, Messages
from specjax.support.validation import is_integer, is_list, plain
from specjax_models import Card

Prompt = str | Sequence[int] | Messages | ChatPrompt


class TooLong(ValueError):
    """The target's context cannot hold the prompt."""


def listed(prompts: Any) -> Sequence[Any]:
    """Returns a list of prompts. A bare string, list of ids or list of messages is one prompt."""
    many = plain(prompts)
    if isinstance(many, Iterable) and not isinstance(many, str | bytes | Mapping):
        many = [plain(prompt) for prompt in many]
    if not is_list(many) or (many and (is_integer(many[0]) or isinstance(many[0], Mapping))):
        return [many]
    return many


def encode_all(
    card: Card,
    prompts: Prompt | Iterable[Prompt],
    *,
    chat: ChatOptions,
    labels: Sequence[str] | None = None,
) -> list[list[int]]:
    """Returns each prompt's token ids, or raises a ValueError that names the bad prompt."""
    many = listed(prompts)
    encoded = []
    for index, prompt in enumerate(many):
        try:
            encoded.append(_checked(card, _encode(card, prompt, chat)))
        except ValueError as error:
            if len(many) == 1 and not labels:
                raise
            label = labels[index] if labels else f"prompt {index + 1} of {len(many)}"
            kind = TooLong if isinstance(error, TooLong) else ValueError
            raise kind(f"{label}: {error}") from error
    return encoded


def _encode(card: Card, prompt: Any, chat: ChatOptions) -> list[int]:
    if chat.wraps(prompt, card.tokenizer):
        own = prompt if isinstance(prompt, ChatPrompt) else ChatPrompt(prompt)
        contents = (message.get("content") for message in own.messages)
        _check_size(card, sum(len(text) for text in contents if isinstance(text, str)))
        return chat.encode(own, card.tokenizer, finished=False)
    if isinstance(prompt, str):
        _check_size(card, len(prompt))
        return card.tokenizer.encode(prompt)
    if is_list(prompt) and all(is_integer(plain(token)) for token in prompt):
        return [int(token) for token in prompt]
    raise ValueError(
        "a prompt is a string, a list of token ids, or a list of messages with a role and "
        f"content, not {prompt!r:.60}"
    )


def _check_size(card: Card, characters: int) -> None:
    """Raises `TooLong` for a text that cannot fit the context, without encoding it."""
    card.tokenizer.require("a prompt of text")
    if characters > card.context_length and (
        characters > card.context_length * card.tokenizer.longest_piece
    ):
        raise TooLong(
            f"the prompt is too long: its {characters:,} characters cannot fit the target's "
            f"context of {card.context_length} tokens"
        )


def _checked(card: Card, tokens: list[int]) -> list[int]:
    """Returns a prompt's ids, with an encoder-decoder's start token, or raises ValueError."""
    if not tokens:
        raise ValueError("the prompt is empty")
    if card.decoder_start_id is not None:
        tokens = [*tokens, card.decoder_start_id]
    if len(tokens) >= card.context_length:
        raise TooLong(
            f"the prompt is too long: it has {len(tokens)} tokens, and the target's context of "
            f"{card.context_length} must hold at least one more"
        )
    for token in tokens:
        if not 0 <= token < card.vocab_size:
            raise ValueError(f"token id {token} is outside the vocabulary of {card.vocab_size}")
    return tokens
