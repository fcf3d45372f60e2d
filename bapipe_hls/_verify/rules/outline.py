"""What holds for a function whatever its arguments are."""

from collections.abc import Iterator
from typing import NamedTuple

from bapipe_hls._verify.rules.pragmas import bound_operations, operator_of
from bapipe_hls._verify.rules.tree import LOOPS, Function, Kind, Node, Sort, Variable
from bapipe_hls._verify.rules.values import is_power_of_two, takes_one_adder


class Outline(NamedTuple):
    changed: set[Variable]  # after they are given their first value
    irregular: set[Node]  # loops whose body changes their counter
    bound: dict[Node, str]  # the implementation that a bind_op gives an operation
    costly: set[Node]  # code that may hold a loop, or an operator that is counted or checked


class Outlines(dict[Function, Outline]):
    def __missing__(self, function: Function) -> Outline:
        bound = {
            operation: str(node.options.get("impl"))
            for node in function.nodes
            if node.is_pragma("bind_op")
            for operation in bound_operations(node, function)
        }
        costly: set[Node] = set()
        for node in reversed(function.nodes):  # children first
            calls_costly = node.function and self[node.function].costly
            if calls_costly or node in bound or _costs(node) or costly.intersection(node.children):
                costly.add(node)
        irregular = {
            loop
            for loop in function.nodes
            if loop.kind is Kind.FOR
            and set(_changed(loop.children[-1])).intersection(_changed(loop.children[2]))
        }
        self[function] = Outline(set(_changed(function.body)), irregular, bound, costly)
        return self[function]


def picks_bank(node: Node) -> bool:
    """Whether it takes the last index of an array that has several."""
    nested = node.kind is Kind.INDEX and node.children[0].uncast().kind is Kind.INDEX
    return nested and node.type.sort is not Sort.ARRAY


def _costs(node: Node) -> bool:
    name = operator_of(node)
    if name == "mul":
        return not any(c.value is not None and takes_one_adder(c.value) for c in node.children)
    if node.text in ("/", "%") and node.type.sort is Sort.INTEGER:
        return not is_power_of_two(node.children[1].value or 0)
    return name.startswith("f") or node.kind in LOOPS or picks_bank(node)


def _changed(node: Node, only_read: bool = False) -> Iterator[Variable]:
    """A number that is merely read is under a cast, or is an arm of a choice that is."""
    if node.kind is Kind.VARIABLE and node.variable and not only_read and not node.type.const:
        yield node.variable
    for child in node.children:
        yield from _changed(
            child, node.kind is Kind.CAST or (node.kind is Kind.CHOICE and only_read)
        )
