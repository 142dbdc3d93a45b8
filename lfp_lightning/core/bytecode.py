"""What a function's bytecode says about the state that it can get at."""

import dis
from functools import cache
from types import CodeType
from typing import NamedTuple

_BY_STRING = {"getattr", "setattr", "delattr", "globals", "vars", "__dict__"}
_PUSHES = ("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_DEREF")
_IN_AN_INDEX = ("LOAD_", "BINARY_", "UNARY_", "BUILD_", "PRECALL", "CALL", "KW_NAMES", "PUSH_NULL")


class Names(NamedTuple):
    """The global variables and the attributes that code uses, those of either that it sets, and what it imports."""

    variables: frozenset[str]
    attributes: frozenset[str]
    stored: frozenset[str]
    imports: frozenset[str]


@cache
def names_in(code: CodeType) -> Names:
    """The names in ``code`` and in its inner functions. Where it looks names up by strings, its strings count too."""
    uses = [(use.opname, use.argval) for use in dis.get_instructions(code) if use.opcode in dis.hasname]
    if _BY_STRING.intersection(code.co_names):
        strings = [value for value in code.co_consts if isinstance(value, str) and value.isidentifier()]
        uses += [("STORE_GLOBAL_ATTR", string) for string in strings]
    marks = (("GLOBAL",), ("ATTR", "METHOD", "IMPORT_FROM"), ("STORE", "DELETE"), ("IMPORT_NAME",))
    own = [frozenset(name for use, name in uses if any(mark in use for mark in kind)) for kind in marks]
    inner = [names_in(value) for value in code.co_consts if isinstance(value, CodeType)]
    return Names(*map(frozenset.union, own, *inner))


@cache
def glances_in(code: CodeType) -> dict[tuple[int, str], int]:
    """The attributes that ``code`` loads only to measure or to index them, by the instruction's offset and the name.

    The number is how many indices follow: 0 for ``len(a.b)`` and ``a.b.shape``, 2 for ``a.b[i][j]``. Whatever is not
    recognised is left out, which makes a reading slower and no less safe.
    """
    steps, found = list(dis.get_instructions(code)), {}
    for at, step in enumerate(steps):
        if step.opname != "LOAD_ATTR":
            continue
        after, count, start = steps[at + 1], 0, at + 1
        while end := _after_index(steps, start):
            count, start = count + 1, end
        is_argument = after.opname.endswith("CALL") and after.arg == 1 and steps[at - 1].opname.startswith("LOAD_FAST")
        is_length = is_argument and (steps[at - 2].opname, steps[at - 2].argval) == ("LOAD_GLOBAL", "len")
        if count or is_length or (after.opname == "LOAD_ATTR" and after.argval in ("shape", "ndim", "dtype")):
            found[step.offset, step.argval] = count
    return found


def _after_index(steps: list[dis.Instruction], start: int) -> int | None:
    """The position that follows ``[...]``, if from ``start`` the code reads an item of the value on the stack."""
    above = 0
    for at, step in enumerate(steps[start:], start):
        is_read = step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")
        if (is_read and above == 1) or (step.opname == "BINARY_SLICE" and above == 2):
            return at + 1
        if not step.opname.startswith(_IN_AN_INDEX if above else _PUSHES):
            return None
        if (above := above + dis.stack_effect(step.opcode, step.arg)) < 1:
            return None
    return None
