"""Which target filled a state's cache, so that the host can refuse to go on with another."""

import zlib

import jax
import numpy as np
from jaxtyping import UInt32

from specjax import errors
from specjax.core.state import State
from specjax.decoder.decoder import Decoder, checked_decoder
from specjax_models import Model
from specjax_models.contract.digests import identify
from specjax_models.devices.mesh import to_host

_ERRORS = (errors.TargetRevisionMismatch, errors.AdapterMismatch, errors.DtypeMismatch)


def origin_of(target: Model) -> UInt32[np.ndarray, " 3"]:
    """A checksum for each of `_ERRORS`. Under `jit` the weights are unknown, and these are 0."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(target)):
        return np.zeros(len(_ERRORS), np.uint32)
    identity = identify(target)
    fields = (identity.revision, identity.adapter, target.card.dtype)
    return np.array([zlib.crc32(str(field).encode()) for field in fields], np.uint32)


def require_origin(decoder: Decoder, state: State) -> None:
    checked_decoder(decoder).require_fit(checked_state(state))
    rows, stamps = to_host((state.origin, state.stamps))
    for error, own, found in zip(_ERRORS, origin_of(decoder.target), rows.T, strict=True):
        if (rows.any(axis=1) & (found != own)).any():
            raise error(
                f"the state's cache was filled by a target with another {error.field}; "
                "specjax.refresh reads its text again"
            )
    if (stamps[:, 1:] != np.asarray(decoder.stamps)[None, 1:]).any():
        raise errors.DraftAdapterMismatch(
            "the state's draft cache is from another version; specjax.refresh reads its text again"
        )


def checked_state(state: State) -> State:
    if isinstance(state, State):
        return state
    raise TypeError(f"state must be a State, not {state!r:.60}")
