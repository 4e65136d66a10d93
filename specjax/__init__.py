"""Exact speculative decoding in JAX. `p` is the target's distribution and `q` the draft's."""

from specjax.decoder import Decoder
from specjax.drafters import Context, Draft, Drafter
from specjax.generation import generate
from specjax.results import Result, Stats
from specjax.round import RoundInfo, step
from specjax.rules import AcceptanceRule, Decision
from specjax.start import init
from specjax.state import State
from specjax_models import CheckpointError, Model, load

__all__ = [
    "AcceptanceRule",
    "CheckpointError",
    "Context",
    "Decision",
    "Decoder",
    "Draft",
    "Drafter",
    "Model",
    "Result",
    "RoundInfo",
    "State",
    "Stats",
    "generate",
    "init",
    "load",
    "step",
]
