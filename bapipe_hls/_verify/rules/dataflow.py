"""Dataflow regions have UG1399's canonical form, and their processes share only channels."""

from collections import defaultdict
from collections.abc import Iterator

from bapipe_hls._verify.rules.accesses import AccessFinder
from bapipe_hls._verify.rules.ports import bundles_of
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

_Users = dict[Variable, list[Node]]  # the processes that use each variable, in order


def check_dataflow(top: Function) -> Iterator[Violation]:
    finder, bundles = AccessFinder(), bundles_of(top)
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
    if not statement.children or statement.type.has(Sort.STREAM):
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
        if variable.static and not variable.type.has(Sort.STREAM):
            return f"{variable.name} is static, so it belongs inside the process that owns it"
        return "" if _only_declares(statement) else f"{variable.name} must not be initialised"
    process = statement.function
    if process is None or process.from_library:
        return "a region holds only declarations and calls, none of them conditional"
    if statement.type.sort is not Sort.VOID:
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
    region: Node, finder: AccessFinder, bundles: dict[Variable, str]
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
        if variable.static and not variable.type.has(Sort.STREAM):
            text = f"is static, so it belongs inside {process.function.name}, which writes it"
            yield process.breaks("channel", f"{variable.name} {text}")


def _channel_fault(
    variable: Variable, readers: list[Node], writers: list[Node], order: list[Node]
) -> str:
    if len(writers) != 1:
        return f"needs one producer, and is written by {_names(writers)}"
    if len(readers) != 1 and not variable.type.is_number:
        return f"needs one consumer, and is read by {_names(readers)}"
    if readers == writers and variable.type.has(Sort.STREAM):
        return f"is a stream, and has {_names(readers)} at both ends"
    if readers and order.index(readers[0]) < order.index(writers[0]):
        return f"feeds back from {_names(writers)} to {_names(readers[:1])}"
    return ""


def _sharing_fault(variable: Variable, readers: list[Node], writers: list[Node]) -> str:
    users = list(dict.fromkeys(writers + readers))
    if writers and len(users) > 1:
        return f"is written by {_names(writers[:1])} and also used by {_names(users[1:])}"
    copied = not variable.type.has(Sort.POINTER, Sort.ARRAY, Sort.STREAM)
    rom = variable.static and any(layer.const for layer in variable.type.layers())
    return "" if len(users) < 2 or copied or rom else f"is read by {_names(users)}"


def _names(processes: list[Node]) -> str:
    return " and ".join(p.function.name for p in processes if p.function) or "no process"
