"""What is known about a model without its weights."""

import dataclasses

from specjax_models.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Card:
    """The facts that prompts and drafts are checked against.

    `vocab_size` counts the rows of the embedding, which may be padded past the tokenizer's last
    id. `revision` is a digest of the checkpoint and `dtype` the type of its matrices, both known
    once it is loaded. Those two and the name take no part in comparisons, so checkpoints that
    differ in their weights alone share their compiled programs.
    """

    name: str = dataclasses.field(compare=False)
    vocab_size: int
    context_length: int
    eos_ids: tuple[int, ...]
    tokenizer: Tokenizer
    revision: str | None = dataclasses.field(default=None, compare=False)
    dtype: str | None = dataclasses.field(default=None, compare=False)
