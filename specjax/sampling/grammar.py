"""This module constrains the output to a JSON schema or a regular expression, with llguidance.

The round asks the host which tokens may follow a text. The answer depends on that text alone: a
row's matcher is only a cache, which is rolled back to where it agrees with the text.
"""

import functools
import itertools
import json
import operator
import re
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt8

from specjax.sampling.history import History
from specjax_models import Card

MAX_SOURCE_BYTES = 2**20

# Any spelling of the text is allowed, and not only the one that the tokenizer would choose.
_PREAMBLE = '%llguidance {"no_forcing": true}\nstart: '
# Free white space lets a model fill its budget with nothing.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@functools.lru_cache(maxsize=256)
def source(
    card: Card, json_schema: str | None, regex: str | None, starts_text: bool = True
) -> bytes:
    """Returns the llguidance grammar for a schema or a regex, or raises if it does not compile."""
    name = "json_schema" if json_schema else "regex"
    if json_schema and regex:
        raise ValueError("give a prompt a json_schema or a regex, not both")
    if len((json_schema or regex or "").encode()) > MAX_SOURCE_BYTES:
        raise ValueError(f"{name} is longer than {MAX_SOURCE_BYTES:,} bytes")
    if not any(0 <= token < card.vocab_size for token in card.eos_ids):
        raise ValueError(f"{name} needs a target with an EOS token, to end the text with")
    if json_schema:
        schema = _unwrapped(json.loads(json_schema))
        text = f"{_PREAMBLE}%json {json.dumps({'x-guidance': _LAYOUT} | schema)}"
    elif re.search(r"(?<!\\)(\\\\)*\\\Z", regex or ""):
        raise ValueError("regex is not valid: it ends in a lone backslash")
    else:
        text = f"{_PREAMBLE}/{_llguidance().regex_to_lark(regex, '')}/"
    grammar = Grammar(card, text, starts_text)
    if grammar.error:  # the numbered lines of its message list the grammar built here
        cause = " ".join(re.sub(r"(?m)^ *\d+ \|.*|^at \d+\(\d+\): ", "", grammar.error).split())
        raise ValueError(f"{name} is not valid or not supported: {cause:.400}")
    if not any(grammar.after(0, []) or b""):
        raise ValueError(f"no text that the target can spell matches this {name}")
    return text.encode()


def _unwrapped(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns the schema inside OpenAI's wrappers, which as schemas would allow anything."""
    for key, others in ("json_schema", {"type"}), ("schema", {"name", "description", "strict"}):
        if isinstance(schema.get(key), dict) and schema.keys() <= {key, *others}:
            schema = schema[key]
    return schema


def allowed(
    sources: Int[Array, "batch source"],
    starts_text: Bool[Array, " batch"],
    history: History,
    card: Card,
) -> Bool[Array, "batch vocab"]:
    """Returns a mask of the tokens that may come next. A row without a grammar allows all."""
    batch, size = len(sources), card.vocab_size
    packed = jax.pure_callback(
        functools.partial(_masks, card),
        jax.ShapeDtypeStruct((batch, -(-size // 8)), jnp.uint8),
        *(sources, starts_text, history.tokens, history.prompt_length, history.length),
        vmap_method="broadcast_all",
    )
    return jnp.unpackbits(packed, axis=1, count=size, bitorder="little").astype(bool)


def _masks(card: Card, *arrays: Any) -> UInt8[np.ndarray, "*rows bytes"]:
    """Returns the allowed tokens of each row as packed bits. It runs on the host."""
    sources, starts_text, tokens, starts, ends = map(np.asarray, arrays)
    masks = np.full((*ends.shape, -(-card.vocab_size // 8)), 255, np.uint8)
    for at in map(tuple, np.argwhere(sources[..., 0] >= 0)):
        grammar = _compiled(card, sources[at].tobytes(), bool(starts_text[at]))
        if (mask := grammar.after(at[-1], tokens[at][starts[at] : ends[at]].tolist())) is not None:
            masks[at] = np.frombuffer(mask, np.uint8, masks.shape[-1])
    return masks


@functools.lru_cache(maxsize=4096)
def _compiled(card: Card, padded: bytes, starts_text: bool) -> "Grammar":
    values = np.frombuffer(padded, np.int16)
    return Grammar(card, values[values >= 0].astype(np.uint8).tobytes().decode(), starts_text)


class Grammar:
    """A `Grammar` is a compiled grammar, with a matcher for each row that has used it.

    With `starts_text`, the output's first token is spelled as at the start of a text.
    """

    def __init__(self, card: Card, text: str, starts_text: bool = True) -> None:
        vocabulary, first = _vocabulary(card)
        self._first = first if starts_text else 0
        self._root = _llguidance().LLMatcher(vocabulary, text, log_level=0)
        self.error: str = self._root.get_error()
        self._card, self._lock = card, threading.Lock()
        self._rows: dict[int, tuple[Any, list[int]]] = {}

    def after(self, row: int, output: list[int]) -> bytes | None:
        """Returns the tokens that may follow `output`, as packed bits.

        It returns None if `output` has ended or broken the grammar, so that nothing is drawn after
        it.
        """
        if not all(0 <= t < self._card.vocab_size and t not in self._card.eos_ids for t in output):
            return None
        output = [output[0] + self._first, *output[1:]] if output else []
        with self._lock:
            matcher, taken = (
                self._rows.pop(row) if row in self._rows else (self._root.deep_copy(), [])
            )
            shared = sum(itertools.takewhile(bool, map(operator.eq, taken, output)))
            if shared < len(taken):
                matcher.rollback(len(taken) - shared)
            reached = shared + matcher.try_consume_tokens(output[shared:])
            mask = matcher.compute_bitmask() if reached == len(output) else None
            if matcher.is_error():  # a limit of llguidance: nothing is allowed, which is reported
                return bytes(-(-self._card.vocab_size // 8))
            self._rows[row] = matcher, output[:reached]
        skipped = 0 if output else self._first // 8
        return mask and mask[skipped : skipped - (-self._card.vocab_size // 8)]


@functools.lru_cache(maxsize=8)
def _vocabulary(card: Card) -> tuple[Any, int]:
    """Returns llguidance's tokenizer, and the offset to add to the id of a text's first token.

    Where a first token loses its leading space, a second copy of the vocabulary spells it so.
    """
    eos_ids = [token for token in card.eos_ids if 0 <= token < card.vocab_size]
    ids = range(8 * -(-card.vocab_size // 8))  # a mask of whole bytes
    silent = {*eos_ids, *ids[card.vocab_size :]}
    spelled, at_start = (
        [b"" if token in silent else card.tokenizer.spell(token, first) for token in ids]
        for first in (False, True)
    )
    first = 0 if at_start == spelled else len(ids)
    if first:
        spelled, eos_ids = spelled + at_start, eos_ids + [first + token for token in eos_ids]

    class Vocabulary:
        eos_token_id, bos_token_id = eos_ids[0], None
        tokens = tuple(text or b"\xff<%d>" % token for token, text in enumerate(spelled))
        special_token_ids = tuple(token for token, text in enumerate(spelled) if not text)

        def __call__(self, text: bytes) -> list[int]:
            return []  # only forcing would encode text

    llguidance = _llguidance()
    wrapper = llguidance.TokenizerWrapper(Vocabulary())
    return llguidance.LLTokenizer(wrapper, eos_token=eos_ids), first


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError as error:
        raise ValueError('json_schema and regex need: pip install "specjax[grammar]"') from error
    return llguidance
