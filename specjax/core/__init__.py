"""This package defines the data that drafters, rules and controllers see."""

from specjax.core.context import DEFAULT_K, Context, Extent, Feedback, Hidden
from specjax.core.draft import Draft
from specjax.core.part import Part
from specjax.core.processor import LogitsProcessor
from specjax.core.randomness import Purpose, Stream
from specjax.core.scores import Scores
from specjax.core.state import State, Status

__all__ = [
    "DEFAULT_K",
    "Context",
    "Draft",
    "Extent",
    "Feedback",
    "Hidden",
    "LogitsProcessor",
    "Part",
    "Purpose",
    "Scores",
    "State",
    "Status",
    "Stream",
]
