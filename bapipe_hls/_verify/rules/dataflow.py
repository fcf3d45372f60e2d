"""Dataflow regions have UG1399's canonical form, and their processes share only channels."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from bapipe_hls._verify.rules.source_rules import bundles_of
from bapipe_hls._verify.rules.tree import (
    LOOPS,
    Category,
    Function,
    Kind,
    Node,
    Variable,
    Violation,
    functions_under,
)

# ---- Which variables a call reads and writes, through pointers, references and further calls.
# A variable stands for all of its elements, and a pointer for what it points to. Every branch
# counts, unless its condition is a constant expression that rules it out.

Variables = set[Variable]


@dataclass
class _Accesses:
    reads: Variables = field(default_factory=set)
    writes: Variables = field(default_factory=set)
    returned: Variables = field(default_factory=set)  # what the result may refer to


class _AccessFinder:
    def __init__(self) -> None:
        self._summaries: dict[Function, _Accesses] = {}
        self._aliases: dict[Variable, Variables] = defaultdict(set)  # of local pointers
        self._arguments: dict[Variable, Variables] = defaultdict(set)  # from anywhere

    def of(self, code: Node) -> _Accesses:
        found = _Accesses()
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

    def _use(self, node: Node, found: _Accesses) -> None:
        named = self._visit(node, found)
        only_address = node.type.category in (Category.POINTER, Category.ARRAY)
        if named and not only_address and node.uncast().kind is not Kind.ASSIGN:
            found.reads |= named

    def _visit(self, node: Node, found: _Accesses) -> Variables:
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

    def _store(self, node: Node, found: _Accesses) -> Variables:
        target, value = node.children[0], node.children[-1]
        variable = node.variable or (
            target.variable if node.type.category is Category.POINTER else None
        )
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

    def _call(self, call: Node, callee: Function, found: _Accesses) -> Variables:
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
        return not node.type.is_number and node.type.category is not Category.VOID
    if node.kind is Kind.CHOICE:
        return child is not node.children[0]
    if node.kind in (Kind.INDEX, Kind.BINARY):
        return child.type.category is Category.POINTER
    return node.kind in (Kind.MEMBER, Kind.RETURN) or (
        node.kind is Kind.UNARY and node.text in ("*", "&")
    )


# ---- The rules

_Users = dict[Variable, list[Node]]  # the processes that use each variable, in order


def check_dataflow(top: Function) -> Iterator[Violation]:
    finder, bundles = _AccessFinder(), bundles_of(top)
    finder.of(top.body)
    for function in functions_under(top):
        loops = [node for node in function.nodes if node.kind in LOOPS]
        loops = [loop for loop in loops if loop.children[-1].turns_on("dataflow")]
        for loop in loops:
            yield from _check_loop(loop, function)
        for region in [function.body, *(loop.children[-1] for loop in loops)]:
            if region.turns_on("dataflow"):
                yield from _check_form(region)
                yield from _check_sharing(region, finder, bundles)


def _statements(block: Node) -> list[Node]:
    """With braces and lists of declarations opened, and without pragmas."""
    return [
        statement
        for child in block.children
        for statement in (_statements(child) if child.kind is Kind.BLOCK else [child])
        if statement.kind is not Kind.PRAGMA
    ]


def _check_loop(loop: Node, function: Function) -> Iterator[Violation]:
    if not _counts_up(loop, function):
        text = "the loop must count from 0 by 1, to a constant or an argument of its function"
        yield loop.breaks("dataflow", text)
    others = [s for s in _statements(function.body) if s is not loop and not _only_declares(s)]
    if others:
        text = f"{function.name} has a dataflow loop, so it may have no other code"
        yield others[0].breaks("dataflow", text)


def _counts_up(loop: Node, function: Function) -> bool:
    if loop.kind is not Kind.FOR:
        return False
    start, condition, step, _ = loop.children
    if (start.kind, condition.text, step.kind, step.text) != (Kind.DECLARE, "<", Kind.ASSIGN, "+"):
        return False
    counter, bound = (side.uncast() for side in condition.children)
    return (
        [value.value for value in start.children] == [0]
        and counter.variable is start.variable is step.children[0].variable
        and step.children[1].value == 1
        and (bound.kind is Kind.CONSTANT or bound.variable in function.parameters)
    )


def _only_declares(statement: Node) -> bool:
    """A constructor may hold pragmas, and a stream may be given a name."""
    if statement.kind is not Kind.DECLARE:
        return False
    if not statement.children or statement.type.has(Category.STREAM):
        return True
    value = statement.children[0].uncast()
    if value.function:
        return len(value.children) == 1 and not _statements(value.function.body)
    if value.kind is Kind.COMPOSE:
        return not value.children and not value.text
    return value.kind is Kind.CONSTANT and statement.type.const


def _check_form(region: Node) -> Iterator[Violation]:
    for statement in _statements(region):
        if text := _form_fault(statement):
            yield statement.breaks("dataflow", text)


def _form_fault(statement: Node) -> str:
    if statement.kind is Kind.DECLARE and (variable := statement.variable):
        if variable.static and not variable.type.has(Category.STREAM):
            return f"{variable.name} is static, so it belongs inside the process that owns it"
        return "" if _only_declares(statement) else f"{variable.name} must not be initialised"
    process = statement.function
    if process is None or process.from_library:
        return "a region holds only declarations and calls, none of them conditional"
    if statement.type.category is not Category.VOID:
        return f"the process {process.name} must return void"
    if process.body.turns_on("inline"):
        return f"the process {process.name} must not be inlined"
    for parameter, argument in zip(process.parameters, statement.children, strict=False):
        if not _is_plain(argument):
            return f"{process.name} must get {parameter.name} as a plain variable or a constant"
    return ""


def _is_plain(argument: Node) -> bool:
    value = argument.uncast()
    if value.kind is Kind.COMPOSE:  # a struct is passed by copying it
        return all(map(_is_plain, value.children))
    return value.kind in (Kind.VARIABLE, Kind.CONSTANT)


def _check_sharing(
    region: Node, finder: _AccessFinder, bundles: dict[Variable, str]
) -> Iterator[Violation]:
    statements = _statements(region)
    processes = [statement for statement in statements if statement.function]
    readers: _Users = defaultdict(list)
    writers: _Users = defaultdict(list)
    for process in processes:
        accesses = finder.of(process)
        for users, variables in ((readers, accesses.reads), (writers, accesses.writes)):
            for variable in {origin for v in variables for origin in finder.origins(v)}:
                users[variable].append(process)
        yield from _check_ownership(
            process, {o for v in accesses.writes for o in finder.origins(v)}
        )

    local = {statement.variable: statement for statement in statements if statement.variable}
    for variable in readers.keys() | writers.keys():
        reading, writing = readers[variable], writers[variable]
        if variable in local:
            text = _channel_fault(variable, reading, writing, processes)
        else:
            text = _sharing_fault(variable, reading, writing)
        if text:
            place = local.get(variable) or max(reading + writing, key=processes.index)
            yield place.breaks("channel", f"{variable.name} {text}")
    for verb, users in (("read", readers), ("written", writers)):
        for bundle in set(bundles.values()):
            ports = [port for port in bundles if bundles[port] == bundle]
            using = [p for p in processes if any(p in users[port] for port in ports)]
            if len(using) > 1:
                yield using[1].breaks("bundle", f"{bundle} is {verb} by {_names(using)}")


def _check_ownership(process: Node, written: set[Variable]) -> Iterator[Violation]:
    assert process.function
    inside = functions_under(process.function)
    own = {n.variable for function in inside for n in function.nodes if n.kind is Kind.DECLARE}
    for variable in written - own:
        if variable.static and not variable.type.has(Category.STREAM):
            text = f"is static, so it belongs inside {process.function.name}, which writes it"
            yield process.breaks("channel", f"{variable.name} {text}")


def _channel_fault(
    variable: Variable, readers: list[Node], writers: list[Node], order: list[Node]
) -> str:
    if len(writers) != 1:
        return f"needs one producer, and is written by {_names(writers)}"
    if len(readers) != 1 and not variable.type.is_number:
        return f"needs one consumer, and is read by {_names(readers)}"
    if readers == writers and variable.type.has(Category.STREAM):
        return f"is a stream, and has {_names(readers)} at both ends"
    if readers and order.index(readers[0]) < order.index(writers[0]):
        return f"feeds back from {_names(writers)} to {_names(readers[:1])}"
    return ""


def _sharing_fault(variable: Variable, readers: list[Node], writers: list[Node]) -> str:
    users = list(dict.fromkeys(writers + readers))
    if writers and len(users) > 1:
        return f"is written by {_names(writers[:1])} and also used by {_names(users[1:])}"
    copied = not variable.type.has(Category.POINTER, Category.ARRAY, Category.STREAM)
    rom = variable.static and any(layer.const for layer in variable.type.layers())
    return "" if len(users) < 2 or copied or rom else f"is read by {_names(users)}"


def _names(processes: list[Node]) -> str:
    return " and ".join(p.function.name for p in processes if p.function) or "no process"
