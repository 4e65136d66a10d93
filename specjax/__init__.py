"""Exact speculative decoding in JAX. `p` is the target's distribution and `q` the draft's."""

from specjax import (
    benchmark,
    controllers,
    coupling,
    drafters,
    errors,
    ledger,
    rules,
    training,
    trees,
)
from specjax.admission import admit
from specjax.benchmark import bench
from specjax.checker import Report, check
from specjax.commits import SpeculativeCommit
from specjax.context import Context, Extent, Feedback, Hidden
from specjax.controllers import Controller
from specjax.decoder import Decoder
from specjax.draft import Draft
from specjax.drafters import Drafter
from specjax.generation import TextStream, generate, stream
from specjax.loading import load
from specjax.log import RoundInfo
from specjax.manifest import Manifest
from specjax.processing import LogitsProcessor
from specjax.randomness import Stream
from specjax.results import Result, Stats
from specjax.rollouts import Rollouts, rollout
from specjax.round import step
from specjax.rules import AcceptanceRule, Decision
from specjax.saving import resume, save
from specjax.scores import Scores
from specjax.start import init, refresh
from specjax.state import State
from specjax.trace import Trace
from specjax.transaction import Journal, Transaction
from specjax_models import (
    Block,
    CheckpointError,
    Model,
    Slots,
    from_function,
    random_model,
    visibility,
)

__all__ = [
    "AcceptanceRule",
    "Block",
    "CheckpointError",
    "Context",
    "Controller",
    "Decision",
    "Decoder",
    "Draft",
    "Drafter",
    "Extent",
    "Feedback",
    "Hidden",
    "Journal",
    "LogitsProcessor",
    "Manifest",
    "Model",
    "Report",
    "Result",
    "Rollouts",
    "RoundInfo",
    "Scores",
    "Slots",
    "SpeculativeCommit",
    "State",
    "Stats",
    "Stream",
    "TextStream",
    "Trace",
    "Transaction",
    "admit",
    "bench",
    "benchmark",
    "check",
    "controllers",
    "coupling",
    "drafters",
    "errors",
    "from_function",
    "generate",
    "init",
    "ledger",
    "load",
    "random_model",
    "refresh",
    "resume",
    "rollout",
    "rules",
    "save",
    "step",
    "stream",
    "training",
    "trees",
    "visibility",
]
