"""From what users call a prompt to token ids that the target can continue."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from specjax.arguments import is_integer, is_list, plain
from specjax_models import Card

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class TooLong(ValueError):
    """The target's context cannot hold the prompt."""


def listed(prompts: Any) -> Sequence[Any]:
    """A bare string, list of ids or list of messages is one prompt."""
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
    chat: bool,
    labels: Sequence[str] | None = None,
) -> list[list[int]]:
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


def is_conversation(prompt: Any) -> bool:
    def is_message(message: Any) -> bool:
        return (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and ("content" in message or "tool_calls" in message)
        )

    return is_list(prompt) and len(prompt) > 0 and all(map(is_message, prompt))


def _encode(card: Card, prompt: Any, chat: bool) -> list[int]:
    if isinstance(prompt, str):
        _check_size(card, len(prompt))
        if chat and card.tokenizer.chat_template:
            return card.tokenizer.encode_chat([{"role": "user", "content": prompt}])
        return card.tokenizer.encode(prompt)
    if is_conversation(prompt):
        messages = [_as_text(message) for message in prompt]
        _check_size(card, sum(len(message.get("content") or "") for message in messages))
        return card.tokenizer.encode_chat(messages)
    if is_list(prompt) and all(is_integer(plain(token)) for token in prompt):
        return [int(token) for token in prompt]
    raise ValueError(
        "a prompt is a string, a list of token ids, or a list of messages with a role and "
        f"content, not {prompt!r:.60}"
    )


def _check_size(card: Card, characters: int) -> None:
    """Refuses what cannot fit, without the time that encoding it would take."""
    card.tokenizer.require("a prompt of text")
    if characters > card.context_length and (
        characters > card.context_length * card.tokenizer.longest_piece
    ):
        raise TooLong(
            f"the prompt is too long: its {characters:,} characters cannot fit the target's "
            f"context of {card.context_length} tokens"
        )


def _as_text(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """A template would write anything but a string into the prompt as Python source."""
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return message
    parts: Any = content if is_list(content) else [None]
    if all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        return {**message, "content": "".join(part["text"] for part in parts)}
    raise ValueError(f"a message's content must be text, not {content!r:.60}")


def _checked(card: Card, tokens: list[int]) -> list[int]:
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
