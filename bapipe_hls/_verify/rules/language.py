"""The part of C++ that Vitis synthesises."""

from collections.abc import Iterator

from bapipe_hls._verify.rules.tree import Function, Kind, Node, Sort, Violation

_RULE = "language"


def check_language(function: Function) -> Iterator[Violation]:
    for node in function.nodes:
        if node.kind is Kind.REFUSED:
            yield node.breaks(_RULE, node.text)
        elif node.type.has(Sort.DOUBLE):
            yield node.breaks(_RULE, "a double makes its operators 64 bits wide; write 0.5f")
        elif node.kind is Kind.CAST and _reinterprets(node):
            yield node.breaks(_RULE, "Vitis does not cast between pointers")
        elif node.function and _passes_references(node, node.function):
            text = "a struct of references is a pointer to a pointer, unless its user is inlined"
            yield node.breaks(_RULE, f"{text}: {node.function.name} is not")


def _passes_references(call: Node, callee: Function) -> bool:
    types = [call.type, *(parameter.type for parameter in callee.parameters)]
    refers = any(layer.refers for found in types for layer in found.layers())
    return refers and not callee.body.turns_on("inline")


def _reinterprets(cast: Node) -> bool:
    ends = (cast.type, cast.children[0].type)
    words = {(end.layers()[-1].sort, end.layers()[-1].bits) for end in ends}
    return all(end.sort is Sort.POINTER for end in ends) and len(words) > 1 and not _of_this(cast)


def _of_this(cast: Node) -> bool:
    variable = cast.uncast().variable
    return variable is not None and variable.name == "this"


def check_recursion(top: Function) -> Iterator[Violation]:
    """Each instance of a template is a function of its own, so those may recurse."""
    finished: set[Function] = set()

    def visit(function: Function, callers: tuple[Function, ...]) -> Iterator[Violation]:
        for node in function.nodes:
            if node.function in (*callers, function):
                yield node.breaks(_RULE, f"{function.name} is recursive")
            elif node.function and node.function not in finished:
                yield from visit(node.function, (*callers, function))
        finished.add(function)

    return visit(top, ())
