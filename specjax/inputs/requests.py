"""This module checks prompts and their settings on the host, and turns them into requests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from specjax.inputs.chat import ChatOptions
from specjax.inputs.keywords import REQUEST_KEYWORDS, checked_keywords, per_prompt
from specjax.inputs.prompts import Prompt, encode_all, listed
from specjax.sampling import grammar as grammars
from specjax.sampling.settings import Request
from specjax.support.validation import MAX_K, is_list, plain
from specjax_models import Card


def requests_of_call(
    function: str,
    card: Card,
    prompts: Prompt | Iterable[Prompt],
    arguments: Mapping[str, Any],
    labels: Sequence[str] | None = None,
) -> list[Request]:
    """Returns the requests for a call of `generate`, or of a function that shares its keywords.

    `arguments` are those of the call by name, with the sampling keywords under "sampling". Errors
    name the `function`, and the prompts by their `labels`.
    """
    options = {name: arguments[name] for name in REQUEST_KEYWORDS if name in arguments}
    options |= checked_keywords(function, arguments["sampling"])
    if not is_list(plain(options.get("k"))):
        options["k"] = MAX_K  # the decoder cuts it to size
    chat = ChatOptions(arguments["chat"], arguments["chat_template_kwargs"], arguments["tools"])
    return make_requests(card, prompts, options, chat=chat, labels=labels)


def make_requests(
    card: Card,
    prompts: Prompt | Iterable[Prompt],
    options: Mapping[str, Any],
    *,
    chat: ChatOptions,
    labels: Sequence[str] | None = None,
) -> list[Request]:
    """Returns one checked `Request` for each prompt.

    `options` are keywords of `generate`, as the user gave them. Errors name the prompts by their
    `labels`.
    """
    encoded = encode_all(card, prompts := listed(prompts), chat=chat, labels=labels)
    columns = per_prompt(options, len(encoded))
    own_seeds = is_list(plain(options.get("seed")))
    requests = []
    for index, tokens in enumerate(encoded):
        fields = {name: column[index] for name, column in columns.items()}
        fields["max_new_tokens"] = min(fields["max_new_tokens"], card.context_length - len(tokens))
        fields["continues_text"] = _continues_text(card, prompts[index], tokens, chat)
        fields = _for_the_device(card, **fields)
        requests.append(Request(tokens, index=0 if own_seeds else index, **fields))
    return requests


def _continues_text(card: Card, prompt: Any, tokens: list[int], chat: ChatOptions) -> bool | None:
    """Returns the value of `Request.continues_text` for a prompt."""
    if card.is_encoder_decoder or not card.tokenizer.drops_first_space:
        return None
    return not chat.wraps(prompt, card.tokenizer) and any(map(card.tokenizer.spell, tokens))


def _for_the_device(
    card: Card,
    *,
    logit_bias: Mapping[int, float] | None = None,
    stop: Sequence[str] | None = None,
    stop_token_ids: Sequence[int] | None = None,
    json_schema: str | None = None,
    regex: str | None = None,
    **fields: Any,
) -> dict[str, Any]:
    """Returns a request's fields, with biases, stops and grammars encoded as in `Settings`."""
    for name, ids in ("logit_bias", logit_bias), ("stop_token_ids", stop_token_ids):
        if ids and max(ids) >= card.vocab_size:
            raise ValueError(f"{name} has id {max(ids)}, and the vocabulary has {card.vocab_size}")
    for name, text in ("stop", stop), ("json_schema", json_schema), ("regex", regex):
        if text:
            card.tokenizer.require(f"`{name}`")
    if logit_bias:
        fields["bias_ids"], fields["bias_values"] = zip(*sorted(logit_bias.items()), strict=True)
    if stop or stop_token_ids:
        # A special token spells nothing in the text, so a stop string that names one is its id.
        named = (card.tokenizer.special_ids.get(text) for text in stop or ())
        end_ids = {*(stop_token_ids or ()), *(token for token in named if token is not None)}
        fields["stop_token_ids"] = tuple(sorted(end_ids)) or None
        fields["stop_bytes"] = tuple(text.encode()[::-1] for text in stop or ()) or None
    if json_schema or regex:
        fields["grammar"] = grammars.source(card, json_schema, regex, not fields["continues_text"])
    return fields
