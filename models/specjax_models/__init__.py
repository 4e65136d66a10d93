"""Language models for specjax: the contract that the round uses, architectures, and loading."""

from specjax_models.checkpoints.loading import load, random_model
from specjax_models.contract.card import Card
from specjax_models.contract.model import LAST, Block, Cache, Model, catch_up, prefill, visibility
from specjax_models.files import CheckpointError
from specjax_models.functions.from_function import from_function
from specjax_models.functions.slots import Slots

__all__ = [
    "LAST",
    "Block",
    "Cache",
    "Card",
    "CheckpointError",
    "Model",
    "Slots",
    "catch_up",
    "from_function",
    "load",
    "prefill",
    "random_model",
    "visibility",
]
