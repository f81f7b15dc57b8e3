"""A function's syntax tree, in a form that is the same in every version of Python."""

import ast
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_MUTATING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "extend", "insert", "pop", "setdefault", "update"}
)
_CONSTRUCTORS = frozenset({"__init__", "__post_init__"})


class FunctionSource(NamedTuple):
    """A function's code, the global and attribute ``names`` that it uses, and those it mutates.

    Without source, as at a prompt, the description is of the bytecode.
    """

    description: Any
    has_source: bool
    names: set[str]
    global_names: set[str]
    mutated_names: set[str]


def parse_function(code: CodeType) -> FunctionSource:
    """Describe the function that has this code, without its comments, docstrings and layout."""
    codes = list(_walk_codes(code))
    instructions = [instruction for x in codes for instruction in dis.get_instructions(x)]
    names = {name for x in codes for name in x.co_names}
    global_names = {x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    if not (definitions := _find_definitions(code)):
        constants = [
            c for x in codes for c in x.co_consts if isinstance(c, str | float | int | tuple)
        ]
        description = [constants, [(x.co_code, x.co_names) for x in codes]]
        return FunctionSource(description, False, names, global_names, set())
    mutated_names = set()
    if code.co_name not in _CONSTRUCTORS:
        shared_names = {
            *global_names,
            *code.co_freevars,
            "self",
            "cls",
            *_list_optional_parameters(definitions[0]),
        }
        for node in (node for definition in definitions for node in ast.walk(definition)):
            mutated_names.update(_find_mutated_names(node, shared_names))
    return FunctionSource(_describe_node(definitions), True, names, global_names, mutated_names)


def _walk_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_codes(constant)


def _find_definitions(code: CodeType) -> list[ast.FunctionDef | ast.Lambda]:
    """Return the function's node, or those of all lambdas that start on its line."""
    try:
        definitions = _list_definitions("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return []
    return [
        node
        for node in definitions
        if getattr(node, "name", "<lambda>") == code.co_name
        and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
    ]


@functools.lru_cache(maxsize=16)
def _list_definitions(source: str) -> list[ast.FunctionDef | ast.Lambda]:
    return [x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.FunctionDef | ast.Lambda)]


def _list_optional_parameters(definition: ast.FunctionDef | ast.Lambda) -> list[str]:
    arguments = definition.args.args
    return [x.arg for x in arguments[len(arguments) - len(definition.args.defaults) :]]


def _find_mutated_names(node: ast.AST, shared_names: set[str]) -> list[str]:
    """Return the variable or attribute, such as a log or a cache, that a statement changes."""
    if isinstance(node, ast.Global | ast.Nonlocal):
        return node.names
    target: ast.AST
    if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        target = node
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _MUTATING_METHODS:
        target = getattr(node.func, "value", node)
    else:
        return []
    path = []
    while isinstance(target, ast.Attribute | ast.Subscript):
        path += [target.attr] if isinstance(target, ast.Attribute) else []
        target = target.value
    is_shared = isinstance(target, ast.Name) and target.id in shared_names
    return [*path, getattr(target, "id", "")][:1] if is_shared else []


def _describe_node(node: Any) -> Any:
    if isinstance(node, list):
        return [_describe_node(child) for child in node if not _is_docstring(child)]
    if not isinstance(node, ast.AST):
        return repr(node)
    # Later versions of Python add fields, which are empty in code that earlier ones can run.
    fields = [(name, x) for name, x in ast.iter_fields(node) if x is not None and x != []]
    return [type(node).__name__, *((name, _describe_node(value)) for name, value in fields)]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
