"""Texts between two tokenizers, on the host. Every answer is a function of its tokens alone."""

import codecs
import enum
import functools
import itertools
import unicodedata

import numpy as np
from jaxtyping import Int

from specjax_models import Card

LOOK_BEHIND = 10  # target tokens that are encoded again with a draft, since tokens merge
UNMAPPED = -1

_CHECKED = 16  # the draft must spell so many of the text's last bytes as they are

Tokens = tuple[int, ...]


class Fault(enum.IntEnum):
    """Why a draft was withheld, or cut short."""

    NONE = 0
    LOSSY = 1  # the other tokenizer cannot spell the text, or it is not UTF-8
    NORMALISED = 2  # it spells another form of the text
    UNMAPPED_SPECIAL = 3  # it has no such special token
    STALE_WINDOW = 4  # the draft would merge into a token that is already published


class Bridge:
    """`forward` holds the target's id for each of the draft's, and `backward` the reverse.

    Ids correspond if they spell the same bytes, or are special tokens of one name. Failing that,
    the draft's EOS is the target's. Neither table gives one id twice.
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
        """The whole text in the draft's tokens, without the special ones that it lacks."""
        pieces = [self._target.spell(token) or self._special(token) for token in text]
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        tokens = self._draft.encode(decoder.decode(data := b"".join(pieces)), special=False)
        # The text may end inside a character, whose first bytes then go singly.
        singles = (self._by_bytes.get(bytes([byte])) for byte in decoder.getstate()[0])
        tokens += [token for token in singles if token is not None]
        spelled = b"".join(map(self._draft.token_bytes, tokens[-4 * _CHECKED :]))
        fault = _compare(spelled, data[-_CHECKED:]) if pieces[-1] else Fault.UNMAPPED_SPECIAL
        has_opening = tuple(tokens[: len(self._opening)]) == self._opening
        return (*(() if has_opening else self._opening), *tokens), fault

    def to_target(self, recent: Tokens, drafts: Tokens) -> tuple[Tokens, Fault]:
        """The target's tokens for what the drafts spell, as they would follow `recent`."""
        pieces = list(itertools.takewhile(bool, map(self._draft.spell, drafts)))
        behind = list(itertools.takewhile(bool, map(self._target.spell, reversed(recent))))
        before = b"".join(reversed(behind)).lstrip(bytes(range(0x80, 0xC0)))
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
        known = 0 <= token < len(self.backward) and self.backward[token] != UNMAPPED
        return self._draft.token_bytes(int(self.backward[token])) if known else b""


bridge_between = functools.lru_cache(maxsize=8)(Bridge)


def _by_bytes(card: Card) -> dict[bytes, int]:
    """Where two ids spell the same, the later wins: byte fallbacks come first in a vocabulary."""
    spelled = ((card.tokenizer.spell(token), token) for token in range(card.vocab_size))
    return {text: token for text, token in spelled if text}


def _whole_characters(data: bytes) -> tuple[bytes, Fault]:
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(data).encode(), Fault.NONE
    except UnicodeDecodeError as error:
        return data[: error.start], Fault.LOSSY


def _compare(spelled: bytes, ending: bytes) -> Fault:
    if spelled.endswith(ending):
        return Fault.NONE
    try:
        found, wanted = _folded(spelled.decode(errors="ignore")), _folded(_from_character(ending))
    except UnicodeDecodeError:
        return Fault.LOSSY
    return Fault.NORMALISED if found.endswith(wanted) else Fault.LOSSY


def _from_character(data: bytes) -> str:
    return data.lstrip(bytes(range(0x80, 0xC0))).decode()


def _folded(text: str) -> str:
    """Without the differences that normalisers make: case, accents, forms and spaces."""
    parts = unicodedata.normalize("NFKD", text).casefold()
    return "".join(c for c in parts if not c.isspace() and not unicodedata.combining(c))
