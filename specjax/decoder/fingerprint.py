"""A fingerprint says which weights filled a state's caches, as a row of integers.

It starts with three checksums of the target: of its checkpoint, of any weights that differ from the
checkpoint's, and of its dtype. Then comes the version of the target and of each draft model. Inside
`jax.jit` the weights cannot be read, so a checksum may be 0, which means unknown.
"""

import zlib
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from specjax.support.descriptions import models_in
from specjax.support.pytrees import is_traced
from specjax_models import Model
from specjax_models.contract.digests import identify
from specjax_models.contract.versions import stamp_of

CHECKSUMS = 3

_Array: TypeAlias = Array | np.ndarray


def checkpoint_checksum(target: Model) -> np.int32:
    """Returns a checksum of the checkpoint that a model came from, or 0 if that is unknown."""
    # A traced model may carry the card of another checkpoint that shares its compiled program.
    is_known = target.card.revision is not None and not is_traced(target)
    return _source_checksum(target.card.revision, target) if is_known else np.int32(0)


def fingerprint_of(target: Model, drafter: Any, checkpoint: Any) -> Int[_Array, " parts"]:
    """Returns the fingerprint of a target and a drafter's models, as far as it can be known."""
    versions = map(stamp_of, [target, *models_in(drafter)])
    if is_traced((target, drafter, checkpoint)):
        return jnp.array([checkpoint, 0, 0, *versions], jnp.int32)
    identity = identify(target)
    own = checkpoint or _source_checksum(identity.revision, target)
    others = map(_checksum, (identity.adapter, target.card.dtype))
    return np.array([own, *others, *versions], np.int32)


def differences(
    stored: Int[_Array, "batch parts"], own: Int[_Array, " parts"]
) -> Bool[_Array, "batch parts"]:
    """Returns where each row's fingerprint differs from `own`. An unknown checksum never does."""
    is_version = np.arange(len(own))[None, :] >= CHECKSUMS
    return (stored != own[None, :]) & (((stored != 0) & (own[None, :] != 0)) | is_version)


def _source_checksum(revision: str | None, target: Model) -> np.int32:
    """Returns a checksum that covers a merged adapter too, since a traced step sees no other."""
    return _checksum(" ".join(filter(None, [revision, target.card.adapter])))


def _checksum(value: str | None) -> np.int32:
    return np.uint32(zlib.crc32(str(value).encode())).view(np.int32)
