"""Language models for specjax: the contract that the round uses, architectures, and loading."""

from specjax_models.card import Card
from specjax_models.contract import LAST, Block, Cache, Model, catch_up, prefill, visibility
from specjax_models.files import CheckpointError
from specjax_models.loading import load, random_model
from specjax_models.slots import Slots
from specjax_models.wrapping import from_function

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
