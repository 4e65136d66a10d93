"""A checkpoint's own tokenizer and chat template."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from specjax_models import chat
from specjax_models.files import CheckpointError, Files

# A byte-level vocabulary writes printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_OTHERS)}


class Tokenizer:
    """Text to ids and back. Two tokenizers built from the same files are equal."""

    def __init__(
        self,
        definition: Mapping[str, Any],
        chat_template: str | None = None,
        special_tokens: Mapping[str, str] | None = None,
    ) -> None:
        self.chat_template = chat_template
        self._special_tokens = dict(special_tokens or {})
        # Padding or truncation saved with a tokenizer would silently change the prompt.
        self._source = source = json.dumps({**definition, "padding": None, "truncation": None})
        identity = source + json.dumps([chat_template, self._special_tokens], sort_keys=True)
        self._digest = hashlib.sha256(identity.encode()).digest()
        self._added = {token["id"] for token in definition.get("added_tokens") or []}
        self._specials = {t["id"] for t in definition.get("added_tokens") or [] if t.get("special")}
        self._byte_fallback = '"ByteFallback"' in json.dumps(definition.get("decoder"))
        self._spellings: dict[tuple[int, bool], bytes] = {}
        self._byte_level = '"ByteLevel"' in json.dumps(definition.get("decoder"))
        try:
            built: Any = tokenizers.Tokenizer.from_str(source)
            self._codec = built.compile() if hasattr(built, "compile") else built  # from 1.0
        except Exception as error:  # older versions of the library raise nothing narrower
            raise CheckpointError(f"tokenizer.json is not a valid tokenizer: {error}") from error

    @classmethod
    def read(cls, files: Files) -> "Tokenizer":
        config = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
        template = files.text("chat_template.jinja") or config.get("chat_template")
        if isinstance(template, list):
            named = (entry for entry in template if isinstance(entry, dict))
            template = next((t.get("template") for t in named if t.get("name") == "default"), None)
        if not isinstance(template, str | None):
            raise CheckpointError("tokenizer_config.json has a chat_template that is not text")
        spelled = {k: v.get("content") if isinstance(v, dict) else v for k, v in config.items()}
        special = {k: v for k, v in spelled.items() if k.endswith("_token") and isinstance(v, str)}
        definition = files.json("tokenizer.json", required=True)
        definition = _as_its_class_splits(_with_added_tokens(definition, config), config)
        return cls(definition, template or None, special)

    def files(self) -> dict[str, str]:
        """The text of the files, by name, from which `read` gives this tokenizer again."""
        config = self._special_tokens | {"tokenizer_class": "PreTrainedTokenizerFast"}
        config |= {"chat_template": self.chat_template} if self.chat_template else {}
        return {"tokenizer.json": self._source, "tokenizer_config.json": json.dumps(config)}

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """Raw text. With `special`, it gets whatever the tokenizer adds, such as a BOS token."""
        self.require("text")
        return self._encode(text, add_special_tokens=special)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], *, finished: bool = False
    ) -> list[int]:
        """A conversation, and unless it is `finished`, the start of the assistant's turn.

        Only the template adds special tokens.
        """
        self.require("a chat")
        if self.chat_template is None:
            raise ValueError("the checkpoint has no chat template; give a string or token ids")
        text = chat.render(self.chat_template, messages, self._special_tokens, finished)
        return self._encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of these ids, without special tokens and ids that have no text."""
        known = [token for token in map(int, tokens) if token in self.pieces]
        return self._codec.decode(known, skip_special_tokens=True)

    @functools.cached_property
    def pieces(self) -> Mapping[int, str]:
        """The token mapping: what each id stands for."""
        return {index: piece for piece, index in self._codec.get_vocab().items()}

    @functools.cached_property
    def mapping_digest(self) -> str:
        return hashlib.sha256(json.dumps(sorted(self.pieces.items())).encode()).hexdigest()[:32]

    @functools.cached_property
    def special_ids(self) -> Mapping[str, int]:
        return {self.pieces[token]: token for token in self._specials if token in self.pieces}

    @property
    def eos_ids(self) -> tuple[int, ...]:
        """The id of the `eos_token`, if it names one."""
        eos = self._special_tokens.get("eos_token")
        return tuple(token for token, piece in self.pieces.items() if piece == eos)

    @functools.cached_property
    def opening(self) -> list[int]:
        """What `encode` puts before a text, such as a BOS token."""
        if not self.pieces:
            return []
        whole, bare = self.encode("a"), self.encode("a", special=False)
        return whole[: whole.index(bare[0])] if bare and bare[0] in whole else []

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether an id is the same token to both. Without a tokenizer, it is taken to be."""
        return not self.pieces or not other.pieces or self.pieces == other.pieces

    def require(self, use: str) -> None:
        """Raises if the model has no tokenizer."""

    @functools.cached_property
    def longest_piece(self) -> int:
        return max(map(len, self.pieces.values()), default=1)

    def spell(self, token: int, first: bool = False) -> bytes:
        """The UTF-8 that a token adds to a text, which may be part of a character.

        A special token adds none. As the `first` of a text, a token may lose a leading space.
        """
        if (token, first) not in self._spellings:
            self._spellings[token, first] = self._spell(token, first)
        return self._spellings[token, first]

    def token_bytes(self, token: int) -> bytes:
        """A token as it is shown to people: as `spell` has it, or else by name."""
        return self.spell(token) or self.pieces.get(token, f"<id {token}>").encode()

    def _spell(self, token: int, first: bool) -> bytes:
        if token in self._specials or (piece := self.pieces.get(token)) is None:
            return b""
        if self._byte_level:
            is_bytes = token not in self._added and _BYTES.keys() >= set(piece)
            return bytes(map(_BYTES.__getitem__, piece)) if is_bytes else piece.encode()
        if self._byte_fallback and re.fullmatch(r"<0x[0-9A-F]{2}>", piece) and piece != "<0x20>":
            return bytes.fromhex(piece[3:5])
        before, text = ([], "") if first else self._anchor
        return self.decode([*before, token]).removeprefix(text).encode()

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], str]:
        """An ordinary token, after which a decoder shows what it does in the middle of a text."""
        plain = (t for t, piece in self.pieces.items() if piece.isalnum() and t not in self._added)
        return (tokens := sorted(plain)[:1]), self.decode(tokens)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"character {error.start} of the text is not valid Unicode") from error
        return list(map(int, self._codec.encode(text, add_special_tokens=add_special_tokens).ids))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)


class NoTokenizer(Tokenizer):
    """That of a model which knows only ids. No token spells anything."""

    def __init__(self) -> None:
        self.chat_template, self._digest, self._special_tokens = None, b"", {}
        self._specials, self._spellings = set(), {}
        vars(self)["pieces"] = {}

    def require(self, use: str) -> None:
        raise ValueError(
            f"{use} needs a tokenizer, and this model knows only token ids: give from_function one"
        )

    def files(self) -> dict[str, str]:
        return {}

    def decode(self, tokens: Sequence[int]) -> str:
        return ""


def _as_its_class_splits(definition: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """transformers splits at white space for every T5, although FLAN-T5's file does not."""
    own = definition.get("pre_tokenizer")
    is_t5 = config.get("tokenizer_class") in ("T5Tokenizer", "T5TokenizerFast")
    if not (is_t5 and isinstance(own, dict) and own.get("type") == "Metaspace"):
        return definition
    steps = [{"type": "WhitespaceSplit"}, own]
    return definition | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _with_added_tokens(definition: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """A fine-tuned checkpoint may list its new tokens in tokenizer_config.json alone."""
    usual = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    try:
        listed = (config.get("added_tokens_decoder") or {}).items()
        added = {int(index): {**usual, **token, "id": int(index)} for index, token in listed}
        added |= {token["id"]: token for token in definition.get("added_tokens") or []}
        return definition | {"added_tokens": [added[index] for index in sorted(added)]}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError("the tokenizer's list of added tokens is malformed") from error
