"""A trace is one prompt's acceptance log, as Python values, text or HTML."""

from specjax.trace.records import DraftRecord, RoundRecord, TerminalRecord
from specjax.trace.trace import Trace

__all__ = ["DraftRecord", "RoundRecord", "TerminalRecord", "Trace"]
