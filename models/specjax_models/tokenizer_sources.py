"""From what users give as `tokenizer` to a `Tokenizer`."""

import json
import os
from pathlib import Path
from typing import Any

from specjax_models.files import CheckpointError, Files
from specjax_models.tokenizer import NoTokenizer, Tokenizer


def as_tokenizer(source: Any) -> Tokenizer:
    if source is None:
        return NoTokenizer()
    if isinstance(source, Tokenizer):
        return source
    if isinstance(source, str | os.PathLike):
        try:
            return _read(source)
        except CheckpointError as error:
            raise CheckpointError(f"the tokenizer {os.fspath(source)!r}: {error}") from error
    codec = getattr(source, "backend_tokenizer", source)  # transformers wraps one of `tokenizers`
    if not hasattr(codec, "to_str"):
        raise TypeError(
            "tokenizer must be one of `tokenizers`, a fast one of transformers, a model's "
            f"card.tokenizer, a tokenizer.json, a folder or a hub id, not {source!r:.60}"
        )
    template = getattr(source, "chat_template", None)
    special = getattr(source, "special_tokens_map", {})
    return Tokenizer(
        json.loads(codec.to_str()),
        template.get("default") if isinstance(template, dict) else template,
        {name: token for name, token in special.items() if isinstance(token, str)},
    )


def _read(source: str | os.PathLike[str]) -> Tokenizer:
    if (path := Path(source).expanduser()).is_file():
        return Tokenizer(Files(path.parent).json(path.name))
    if path.suffix == ".json":
        raise CheckpointError("no such file")
    return Tokenizer.read(Files(source))
