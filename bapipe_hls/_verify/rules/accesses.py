"""Which variables a call reads and writes, through pointers, references and further calls.

A variable stands for all of its elements, and a pointer for what it points to. Every branch counts,
unless its condition is a constant expression that rules it out.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from bapipe_hls._verify.rules.tree import Function, Kind, Node, Sort, Variable

Variables = set[Variable]


@dataclass
class Accesses:
    reads: Variables = field(default_factory=set)
    writes: Variables = field(default_factory=set)
    returned: Variables = field(default_factory=set)  # what the result may refer to


class AccessFinder:
    def __init__(self) -> None:
        self._summaries: dict[Function, Accesses] = {}
        self._aliases: dict[Variable, Variables] = defaultdict(set)  # of local pointers
        self._arguments: dict[Variable, Variables] = defaultdict(set)  # from anywhere

    def of(self, code: Node) -> Accesses:
        found = Accesses()
        while True:  # a loop may use a pointer before it moves it
            known = sum(map(len, self._aliases.values()))
            self._use(code, found)
            if known == sum(map(len, self._aliases.values())):
                return found

    def origins(self, variable: Variable) -> Variables:
        """What a parameter or field stands for, in the code that has been looked at."""
        reached = [variable]
        for known in reached:
            reached += self._arguments[known].difference(reached)
        return {known for known in reached if not self._arguments[known]}

    def _use(self, node: Node, found: Accesses) -> None:
        named = self._visit(node, found)
        only_address = node.type.sort in (Sort.POINTER, Sort.ARRAY)
        if named and not only_address and node.uncast().kind is not Kind.ASSIGN:
            found.reads |= named

    def _visit(self, node: Node, found: Accesses) -> Variables:
        """Returns the variables that the node may name or point into, without using them."""
        if node.variable and node.kind in (Kind.VARIABLE, Kind.MEMBER):
            for owner in node.children:
                self._visit(owner, found)
            return self._named(node.variable)
        if node.function:
            return self._call(node, node.function, found)
        if node.kind in (Kind.ASSIGN, Kind.DECLARE) and node.children:
            return self._store(node, found)
        named: Variables = set()
        for child in _live_children(node):
            if _passes_on(node, child):
                named |= self._visit(child, found)
            else:
                self._use(child, found)
        if node.kind is Kind.RETURN:
            found.returned |= named
            return set()
        return named

    def _named(self, variable: Variable) -> Variables:
        if variable not in self._aliases:
            return {variable}
        return set(self._aliases[variable])

    def _store(self, node: Node, found: Accesses) -> Variables:
        target, value = node.children[0], node.children[-1]
        variable = node.variable or (target.variable if node.type.sort is Sort.POINTER else None)
        if variable and variable.is_field:
            self._arguments[variable] |= self._visit(value, found)
            return set()
        if variable and variable.type.is_indirect:
            kept = set() if node.variable else self._named(variable)
            moved_to = self._visit(value, found)
            self._aliases[variable] |= kept | moved_to
            return self._named(variable)
        self._use(value, found)
        if node.kind is Kind.DECLARE:
            return set()
        named = self._visit(target, found)
        found.writes |= named
        if node.text:
            found.reads |= named
        return named

    def _call(self, call: Node, callee: Function, found: Accesses) -> Variables:
        if callee not in self._summaries:
            self._summaries[callee] = self.of(callee.body)
        given: dict[Variable, Variables] = {}
        for parameter, argument in zip(callee.parameters, call.children, strict=False):
            if parameter.type.is_indirect:
                given[parameter] = self._visit(argument, found)
                self._arguments[parameter] |= given[parameter]
            else:
                self._use(argument, found)

        def outside(inside: Variables) -> Variables:
            lasting = {v for v in inside if v.static or v.is_field}
            return lasting.union(*(given.get(v, ()) for v in inside))

        summary = self._summaries[callee]
        found.reads |= outside(summary.reads)
        found.writes |= outside(summary.writes)
        return outside(summary.returned)


def _live_children(node: Node) -> tuple[Node, ...]:
    if node.kind is not Kind.IF or node.children[0].value is None:
        return node.children
    return node.children[1:2] if node.children[0].value else node.children[2:]


def _passes_on(node: Node, child: Node) -> bool:
    """Whether the node names what its child names, or a part of it."""
    if node.kind is Kind.CAST:
        return not node.type.is_number and node.type.sort is not Sort.VOID
    if node.kind is Kind.CHOICE:
        return child is not node.children[0]
    if node.kind in (Kind.INDEX, Kind.BINARY):
        return child.type.sort is Sort.POINTER
    return node.kind in (Kind.MEMBER, Kind.RETURN) or (
        node.kind is Kind.UNARY and node.text in ("*", "&")
    )
