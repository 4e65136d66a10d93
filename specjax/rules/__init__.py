"""Acceptance rules: which drafts to keep, and which token follows them."""

from specjax.rules.base import AcceptanceRule, Decision
from specjax.rules.token import TokenRule

RULES: dict[str, AcceptanceRule] = {"token": TokenRule()}

__all__ = ["RULES", "AcceptanceRule", "Decision", "TokenRule"]
