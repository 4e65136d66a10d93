"""Acceptance rules: which drafts to keep, and which token follows them."""

from specjax.rules.base import AcceptanceRule, Decision
from specjax.rules.block import BlockRule
from specjax.rules.gumbel import GumbelRule
from specjax.rules.inexact import Lenient, Relaxed, Typical
from specjax.rules.token import Sequoia, SpecInfer, TokenRule

RULES: dict[str, AcceptanceRule] = {
    "token": TokenRule(),
    "block": BlockRule(),
    "traversal": BlockRule(),
    "gumbel": GumbelRule(),
    "specinfer": SpecInfer(),
    "sequoia": Sequoia(),
    "lenient": Lenient(),
    "relaxed": Relaxed(),
    "typical": Typical(),
}

__all__ = [
    "RULES",
    "AcceptanceRule",
    "BlockRule",
    "Decision",
    "GumbelRule",
    "Lenient",
    "Relaxed",
    "Sequoia",
    "SpecInfer",
    "TokenRule",
    "Typical",
]
