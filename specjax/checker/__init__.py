"""`check`: evidence that a drafter, a rule or a processor keeps the target's distribution."""

from specjax.checker.api import check
from specjax.checker.report import Counterexample, Finding, Report

__all__ = ["Counterexample", "Finding", "Report", "check"]
