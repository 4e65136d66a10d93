"""Drafters: cheap guesses at the target's next tokens."""

from specjax.drafters.base import Context, Draft, Drafter, NoDrafter
from specjax.drafters.model import ModelDrafter

__all__ = ["Context", "Draft", "Drafter", "ModelDrafter", "NoDrafter"]
