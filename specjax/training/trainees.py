"""What can be trained, a learned drafter or a language model, behind one set of functions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from specjax.decoder.decoder import checked_target
from specjax.decoder.method import require_layers
from specjax.drafters.learned import checkpoint
from specjax.drafters.learned.base import MAX_LAYERS, MAX_WIDTH, Guess, Learned
from specjax.drafters.learned.spec import Spec
from specjax.drafters.model import check_token_mapping
from specjax.support.validation import integer
from specjax.training.texts import Texts
from specjax_models import LAST, Card, Model
from specjax_models.checkpoints import saving, trainable_weights
from specjax_models.contract.digests import tree_digest
from specjax_models.devices import backends
from specjax_models.text.sources import byte_tokenizer
from specjax_models.text.tokenizer import Tokenizer
from specjax_models.transformer import Transformer

#: A model needs `params`, `with_params` and `forward`, as those of `load` and `from_function` have.
Trainee: TypeAlias = Any


def language_model(
    like: Model | Card | None = None,
    *,
    layers: int = 4,
    width: int = 128,
    mlp_width: int | None = None,
    context_length: int = 1024,
    seed: int = 0,
) -> Transformer:
    """An untrained Llama, with the tokens and EOS ids of `like`, or else a token for each byte."""
    width = integer("width", width, minimum=2, maximum=MAX_WIDTH)
    inner = 3 * width if mlp_width is None else mlp_width
    inner = integer("mlp_width", inner, minimum=1, maximum=MAX_WIDTH)
    config = trainable_weights.layer_config(
        width, integer("layers", layers, minimum=1, maximum=MAX_LAYERS), inner
    )
    config["max_position_embeddings"] = integer("context_length", context_length, minimum=2)
    config["architectures"], seed = ["LlamaForCausalLM"], integer("seed", seed)
    if like is None:
        return trainable_weights.fresh_llama(
            config | {"vocab_size": 256}, byte_tokenizer(), (), seed
        )
    card = like if isinstance(like, Card) else checked_target(like).card
    config["vocab_size"] = card.vocab_size
    return trainable_weights.fresh_llama(config, card.tokenizer, card.eos_ids, seed)


def prepared(trainee: Trainee) -> Trainee:
    """With its weights in plain float32, if specjax holds them otherwise."""
    if isinstance(trainee, Learned):
        spec = Spec(trainee.spec.text, backends.choose("xla"))
        return trainable_weights.unpacked(trainee).replace(spec=spec)
    if isinstance(trainee, Transformer):
        return trainable_weights.trainable(trainee)
    if all(hasattr(trainee, name) for name in ("params", "with_params", "forward")):
        return trainee
    raise (ValueError if isinstance(trainee, Model) else TypeError)(
        f"{type(trainee).__name__} cannot be trained: give a learned drafter, or a decoder from "
        "specjax.load, from_function or language_model"
    )


def require_fit(trainee: Trainee, target: Model | None) -> None:
    if isinstance(trainee, Learned):
        if target is None:
            raise ValueError(f"{trainee.kind} needs a target to be trained for")
        trainee.check(checked_target(target).card)
        require_layers(trainee, target.card)
    elif target is not None:
        check_token_mapping(checked_target(target).card, trainee.card)


def reads(trainee: Trainee, target: Model) -> tuple[int, ...]:
    """The target's layers that its training needs."""
    own = trainee.reads(target.card) if isinstance(trainee, Learned) else ()
    return tuple(sorted({*own, LAST}))


def guesses(
    trainee: Trainee, target: Model | None, texts: Texts, key: PRNGKeyArray | None
) -> list[Guess]:
    if isinstance(trainee, Learned) and target is not None:
        return trainee.guesses(target, texts.tokens, texts.states or {}, key)
    logits = trainee.forward(texts.tokens)
    size = logits.shape[2] if target is None else target.card.vocab_size
    return [Guess(logits[..., :size], jnp.arange(logits.shape[1]))]


def shape(trainee: Trainee) -> dict[str, Any]:
    """All that defines it apart from its weights."""
    if isinstance(trainee, Learned):
        own = {"kind": trainee.kind, **trainee.spec.config.fields}
        return own | {"vocabulary_digest": tree_digest(trainee.token_ids)}
    return {
        "kind": "lm",
        **trainee.card.config,
        "token_mapping": trainee.card.tokenizer.mapping_digest,
    }


def tokenizer(trainee: Trainee, target: Model | None) -> Tokenizer:
    """Returns the tokenizer whose mapping `shape` records. A learned drafter has its target's."""
    model: Any = target if isinstance(trainee, Learned) else trainee
    return model.card.tokenizer


def with_params(trainee: Trainee, params: Any, step: Array) -> Trainee:
    """A model's version is the step."""
    version = {} if isinstance(trainee, Learned) else {"version": step}
    return trainee.with_params(params, **version)


def require_storable(trainee: Trainee) -> None:
    if isinstance(trainee, Learned):
        checkpoint.require_kind(trainee)
    elif isinstance(trainee, Transformer):
        trainee.card.tokenizer.require("saving a language model")
    else:
        raise TypeError(
            "train saves a checkpoint that specjax.load reads, which a model of your own is not: "
            "loop over train_step, and save its params yourself"
        )


def save(folder: Path, trainee: Trainee, notes: Mapping[str, Any]) -> None:
    write: Any = checkpoint.save if isinstance(trainee, Learned) else saving.save_model
    write(folder, trainee, notes)
