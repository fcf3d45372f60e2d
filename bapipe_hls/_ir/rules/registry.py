"""The rule of each layer operation, which records its forward pass as primitives.

An operation that only its rule needs to understand can be defined beside that rule. Whoever holds
such an operation has then imported the rule too, even a rank that has only unpickled it.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from bapipe_hls._graph.graph import Layer
from bapipe_hls._graph.operations import Operation
from bapipe_hls._ir.builder import Builder
from bapipe_hls._ir.views import View

Rule = Callable[[Builder, Layer, Any], View | Sequence[View | None]]  # a view for each output
_Rule = TypeVar("_Rule", bound=Rule)

RULES: dict[type[Operation], Rule] = {}


def decomposes(operation: type[Operation]) -> Callable[[_Rule], _Rule]:
    """Marks a function as the rule of that operation."""

    def enter(rule: _Rule) -> _Rule:
        assert operation not in RULES, f"{operation.__name__} has two rules"
        RULES[operation] = rule
        return rule

    return enter
