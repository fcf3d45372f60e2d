"""The variables and functions of one translation unit, each made once."""

from collections.abc import Callable
from dataclasses import replace

from clang.cindex import Cursor, CursorKind

from bapipe_hls._verify.rules import libclang
from bapipe_hls._verify.rules.tree import Function, Node, Sort, Type, Variable


class Declarations:
    def __init__(self, types: libclang.Types, empty_body: Callable[[Cursor], Node]):
        self._types, self._empty_body = types, empty_body
        self._variables: dict[int, Variable] = {}
        self._functions: dict[int, Function] = {}
        self.unread: list[tuple[Function, Cursor]] = []  # their bodies are still empty

    def variable(self, cursor: Cursor) -> Variable:
        key = libclang.identity(cursor)
        if key not in self._variables:
            found = self._types(cursor.type)
            if cursor.kind == CursorKind.PARM_DECL and found.sort is Sort.ARRAY:
                found = replace(found, sort=Sort.POINTER)
            is_field = cursor.kind == CursorKind.FIELD_DECL
            static = libclang.is_static(cursor)
            self._variables[key] = Variable(cursor.spelling, found, static, is_field)
        return self._variables[key]

    def function(self, cursor: Cursor) -> Function:
        key = libclang.identity(cursor)
        if key not in self._functions:
            parameters = [self.variable(argument) for argument in cursor.get_arguments()]
            if cursor.kind != CursorKind.FUNCTION_DECL and not cursor.is_static_method():
                owner = self._types(cursor.semantic_parent.type)
                parameters.insert(0, Variable("this", Type(Sort.POINTER, element=owner)))
            from_library = cursor.location.is_in_system_header
            function = Function(cursor.spelling, parameters, self._empty_body(cursor), from_library)
            self._functions[key] = function
            self.unread.append((function, cursor))
        return self._functions[key]


def why_not_callable(callee: Cursor) -> str:
    if callee.kind in (CursorKind.VAR_DECL, CursorKind.PARM_DECL, CursorKind.FIELD_DECL):
        return "Vitis has no pointers to functions"
    if callee.is_virtual_method():
        return f"{callee.spelling} is virtual"
    if not callee.is_definition() and not callee.location.is_in_system_header:
        return f"{callee.spelling} has no body to synthesise"
    return ""
