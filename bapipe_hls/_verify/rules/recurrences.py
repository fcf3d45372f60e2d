"""No pipeline keeps a float sum in a register, where each iteration would wait for the last.

Sums in memories are the checked emulation's to watch, since their distance depends on the program.
"""

from collections.abc import Iterator

from bapipe_hls._verify.rules.pragmas import operator_of
from bapipe_hls._verify.rules.tree import (
    LOOPS,
    Function,
    Kind,
    Node,
    Sort,
    Variable,
    Violation,
    functions_under,
)


def check_recurrences(function: Function) -> Iterator[Violation]:
    for loop in function.nodes:
        if loop.kind not in LOOPS or not loop.children[-1].turns_on("pipeline"):
            continue
        inside = list(loop.children[-1].walk())
        fresh = {node.variable for node in inside if node.kind is Kind.DECLARE}
        for node in inside:
            if node.kind is not Kind.ASSIGN or node.type.sort is not Sort.FLOAT:
                continue
            kept = _register(node.children[0])
            if kept and kept not in fresh and _feeds_itself(node, kept):
                text = f"{kept.name} feeds its own float operator, which takes several cycles"
                yield node.breaks("pipeline", text)


def _register(target: Node) -> Variable | None:
    """The local variable of which the target is a part."""
    if target.kind is not Kind.VARIABLE:
        return _register(target.children[0]) if target.children else None
    variable = target.variable
    return variable if variable and not variable.static and not variable.type.is_indirect else None


def _feeds_itself(store: Node, kept: Variable) -> bool:
    return _computes(store) or any(
        _computes(node) and any(operand.variable is kept for operand in node.walk())
        for node in store.children[1].walk()
    )


def _computes(node: Node) -> bool:
    callees = functions_under(node.function) if node.function else []
    nodes = [node, *(inner for callee in callees for inner in callee.nodes)]
    return any(operator_of(inner).startswith("f") for inner in nodes)
