"""Trees of drafts, which the target verifies in one pass."""

from specjax.trees.base import Shape
from specjax.trees.dynamic import Dynamic
from specjax.trees.fixed import Tree
from specjax.trees.planning import expected_tokens, fastest, measure, plan

__all__ = ["Dynamic", "Shape", "Tree", "expected_tokens", "fastest", "measure", "plan"]
