"""Language models for specjax: the contract that the round uses, architectures, and loading."""

from specjax_models.checkpoints.loading import load, random_model
from specjax_models.contract.card import Card
from specjax_models.contract.model import (
    LAST,
    Block,
    Cache,
    Model,
    States,
    catch_up,
    first_cache,
    prefill,
    tap,
    visibility,
)
from specjax_models.devices.backends import Backend
from specjax_models.devices.mesh import Placement, to_host
from specjax_models.files import CheckpointError
from specjax_models.functions.from_function import from_function
from specjax_models.functions.slots import Slots
from specjax_models.text.tokenizer import Tokenizer

__all__ = [
    "LAST",
    "Backend",
    "Block",
    "Cache",
    "Card",
    "CheckpointError",
    "Model",
    "Placement",
    "Slots",
    "States",
    "Tokenizer",
    "catch_up",
    "first_cache",
    "from_function",
    "load",
    "prefill",
    "random_model",
    "tap",
    "to_host",
    "visibility",
]
