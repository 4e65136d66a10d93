"""This package holds the controllers, which choose how many tokens to draft in each round.

`CONTROLLERS` maps the names that `k=` takes to the controllers.
"""

from specjax.controllers.base import Controller, Fixed, Outlook, Price
from specjax.controllers.cost_aware import CostAware
from specjax.controllers.schedules import Confidence, Heuristic

CONTROLLERS: dict[str, Controller] = {
    "heuristic": Heuristic(),
    "confidence": Confidence(),
    "cost-aware": CostAware(),
}

__all__ = [
    "CONTROLLERS",
    "Confidence",
    "Controller",
    "CostAware",
    "Fixed",
    "Heuristic",
    "Outlook",
    "Price",
]
