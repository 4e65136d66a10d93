"""Exact speculative decoding in JAX. `p` is the target's distribution and `q` the draft's."""

from specjax import coupling, errors
from specjax.admission import admit
from specjax.checker import Report, check
from specjax.commits import SpeculativeCommit
from specjax.decoder import Decoder
from specjax.drafters import Context, Draft, Drafter
from specjax.generation import TextStream, generate, stream
from specjax.log import RoundInfo
from specjax.manifest import Manifest
from specjax.processing import LogitsProcessor
from specjax.results import Result, Stats
from specjax.round import step
from specjax.rules import AcceptanceRule, Decision
from specjax.saving import resume, save
from specjax.start import init
from specjax.state import State
from specjax.trace import Trace
from specjax.transaction import Journal, Transaction
from specjax_models import Block, CheckpointError, Model, load, visibility

__all__ = [
    "AcceptanceRule",
    "Block",
    "CheckpointError",
    "Context",
    "Decision",
    "Decoder",
    "Draft",
    "Drafter",
    "Journal",
    "LogitsProcessor",
    "Manifest",
    "Model",
    "Report",
    "Result",
    "RoundInfo",
    "SpeculativeCommit",
    "State",
    "Stats",
    "TextStream",
    "Trace",
    "Transaction",
    "admit",
    "check",
    "coupling",
    "errors",
    "generate",
    "init",
    "load",
    "resume",
    "save",
    "step",
    "stream",
    "visibility",
]
