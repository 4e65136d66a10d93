"""What is known about a model without its weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from specjax_models.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Card:
    """The facts that prompts and drafts are checked against.

    `vocab_size` counts the rows of the embedding, which may be padded past the tokenizer's last
    id. An encoder-decoder has a `decoder_start_id`, which ends each of its prompts. A model that
    can exit early, and can show the states between its layers, gives its number of `layers`. One
    whose embedding and head a learned drafter can share gives the `width` of its features.

    Loading adds `revision`, a digest of the checkpoint; `dtype`, the type of its matrices;
    `loaded`, a digest of each leaf; and its `config`. `with_params` adds a `version` that is a
    string. Those and the name take no part in comparisons, so checkpoints that differ in their
    weights alone share their compiled programs.
    """

    name: str = dataclasses.field(compare=False)
    vocab_size: int
    context_length: int
    eos_ids: tuple[int, ...]
    tokenizer: Tokenizer
    decoder_start_id: int | None = None
    layers: int | None = None
    width: int | None = None
    revision: str | None = dataclasses.field(default=None, compare=False)
    dtype: str | None = dataclasses.field(default=None, compare=False)
    loaded: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)
    config: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False, repr=False)
    version: str | None = dataclasses.field(default=None, compare=False)

    @property
    def is_encoder_decoder(self) -> bool:
        """Returns whether the prompt goes through an encoder, as in T5."""
        return self.decoder_start_id is not None
