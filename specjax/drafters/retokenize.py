"""This module translates token sequences between two tokenizers, on the host.

Every result depends only on the tokens given, so a round can be replayed.
"""

import codecs
import enum
import functools
import itertools
import unicodedata

import numpy as np
from jaxtyping import Int

from specjax_models import Card

# How many published tokens are encoded again with a draft's text, which may merge with them.
LOOK_BEHIND = 10
UNMAPPED = -1

_CHECKED = 16  # how many of the text's last bytes the draft's tokens must reproduce exactly

Tokens = tuple[int, ...]


class Fault(enum.IntEnum):
    """A `Fault` is the reason why a draft was withheld or cut short."""

    NONE = 0
    LOSSY = 1  # the other tokenizer cannot represent the text, or the text is not UTF-8
    NORMALISED = 2  # the other tokenizer changes the text's case, accents or spaces
    UNMAPPED_SPECIAL = 3  # the other tokenizer has no such special token
    STALE_WINDOW = 4  # the draft would merge into a token that is already published


class Bridge:
    """A `Bridge` translates between the target's tokens and a draft model's.

    Two ids correspond if they stand for the same bytes, or are special tokens of the same name. If
    neither model's EOS has such a match, the two correspond. Neither table holds an id twice.

    Attributes:
        forward: The target's id for each of the draft's ids, or `UNMAPPED`.
        backward: The draft's id for each of the target's ids, or `UNMAPPED`.
    """

    def __init__(self, target: Card, draft: Card) -> None:
        self._target, self._draft = target.tokenizer, draft.tokenizer
        ours, self._by_bytes = _by_bytes(target), _by_bytes(draft)
        pairs = {token: ours[text] for text, token in self._by_bytes.items() if text in ours}
        names = self._target.special_ids.keys() & self._draft.special_ids.keys()
        pairs |= {self._draft.special_ids[n]: self._target.special_ids[n] for n in sorted(names)}
        for theirs, eos in zip(draft.eos_ids[:1], target.eos_ids, strict=False):
            if theirs not in pairs and eos not in pairs.values():
                pairs[theirs] = eos
        self.forward: Int[np.ndarray, " draft"] = np.full(draft.vocab_size, UNMAPPED, np.int32)
        self.backward: Int[np.ndarray, " vocab"] = np.full(target.vocab_size, UNMAPPED, np.int32)
        for theirs, own in pairs.items():
            if 0 <= theirs < draft.vocab_size and 0 <= own < target.vocab_size:
                self.forward[theirs], self.backward[own] = own, theirs
        is_special = set(self._draft.special_ids.values()).__contains__
        self._opening = tuple(itertools.takewhile(is_special, self._draft.encode("a")))  # a BOS

    def to_draft(self, text: Tokens) -> tuple[Tokens, Fault]:
        """Returns the target's `text` in the draft's tokens, and any fault at its end.

        Special tokens that the draft lacks are left out, and the draft's BOS is put in front.
        """
        pieces = [self._target.spell(token) or self._special(token) for token in text]
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        tokens = self._draft.encode(decoder.decode(data := b"".join(pieces)), special=False)
        # If the text ends inside a character, each of its first bytes becomes a token.
        singles = (self._by_bytes.get(bytes([byte])) for byte in decoder.getstate()[0])
        tokens += [token for token in singles if token is not None]
        spelled = b"".join(map(self._draft.token_bytes, tokens[-4 * _CHECKED :]))
        fault = _compare(spelled, data[-_CHECKED:]) if pieces[-1] else Fault.UNMAPPED_SPECIAL
        has_opening = tuple(tokens[: len(self._opening)]) == self._opening
        return (*(() if has_opening else self._opening), *tokens), fault

    def to_target(self, recent: Tokens, drafts: Tokens) -> tuple[Tokens, Fault]:
        """Returns the text of `drafts` in the target's tokens, and why any of it is left out.

        It is encoded as it would follow `recent`, which are the target's last published tokens. The
        result ends with the first special token, if there is one.
        """
        pieces = list(itertools.takewhile(bool, map(self._draft.spell, drafts)))
        behind = list(itertools.takewhile(bool, map(self._target.spell, reversed(recent))))
        before = _from_character(b"".join(reversed(behind)))
        whole, fault = _whole_characters(data := before + b"".join(pieces))

        tokens: list[int] = []
        if new := whole[len(before) :]:
            encoded = self._target.encode(whole.decode(), special=False)
            spellings = list(map(self._target.token_bytes, encoded))
            if mismatch := _compare(b"".join(spellings), new):
                return (), mismatch
            lengths = list(itertools.accumulate(map(len, reversed(spellings))))
            if len(new) not in lengths:
                return (), Fault.STALE_WINDOW
            tokens = encoded[-1 - lengths.index(len(new)) :]
        if whole == data and len(pieces) < len(drafts):
            if (special := int(self.forward[drafts[len(pieces)]])) == UNMAPPED:
                return tuple(tokens), Fault.UNMAPPED_SPECIAL
            tokens.append(special)
        return tuple(tokens), fault

    def _special(self, token: int) -> bytes:
        """Returns the draft's name for a special token of the target, or b"" if it lacks it."""
        known = 0 <= token < len(self.backward) and self.backward[token] != UNMAPPED
        return self._draft.token_bytes(int(self.backward[token])) if known else b""


bridge_between = functools.lru_cache(maxsize=8)(Bridge)


def _by_bytes(card: Card) -> dict[bytes, int]:
    """Returns a map from the bytes of each ordinary token to its id.

    Where two ids have the same bytes the later one wins, because byte fallbacks come first in a
    vocabulary.
    """
    spelled = ((card.tokenizer.spell(token), token) for token in range(card.vocab_size))
    return {text: token for text, token in spelled if text}


def _whole_characters(data: bytes) -> tuple[bytes, Fault]:
    """Returns the longest prefix of `data` that is whole UTF-8, and LOSSY if a bad byte ends it."""
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(data).encode(), Fault.NONE
    except UnicodeDecodeError as error:
        return data[: error.start], Fault.LOSSY


def _compare(spelled: bytes, ending: bytes) -> Fault:
    """Returns NONE if `spelled` ends with `ending`, and otherwise the kind of difference."""
    if spelled.endswith(ending):
        return Fault.NONE
    try:
        found, wanted = (
            _folded(spelled.decode(errors="ignore")),
            _folded(_from_character(ending).decode()),
        )
    except UnicodeDecodeError:
        return Fault.LOSSY
    return Fault.NORMALISED if found.endswith(wanted) else Fault.LOSSY


def _from_character(data: bytes) -> bytes:
    """Returns UTF-8 bytes without any remains of a character that was cut at their start."""
    return data.lstrip(bytes(range(0x80, 0xC0)))


def _folded(text: str) -> str:
    """Returns the text without what normalisers change: case, accents, Unicode forms and spaces."""
    parts = unicodedata.normalize("NFKD", text).casefold()
    return "".join(c for c in parts if not c.isspace() and not unicodedata.combining(c))
