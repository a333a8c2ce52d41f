"""The shell's whole-number arithmetic and its `test`, on words that are already expanded."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Any

from planner.targets.importing.shell.script import Script
from planner.targets.importing.shell.unknown import OUTPUT, unknowns

Truth = bool | None  # None if only running the script would tell
_OPERATORS: dict[type, Callable[[int, int], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv,
    ast.Mod: operator.mod, ast.Pow: lambda base, power: base ** min(power, 64), ast.Eq: operator.eq,
    ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}


def calculate(script: Script, expression: str) -> str:
    """The value of an arithmetic expression, or an unknown."""
    if not unknowns(expression):
        expression = re.sub(r"\b[A-Za-z_]\w*", lambda name: _operand(script, name[0]), expression)
    if found := unknowns(expression):
        return script.unknown(found[0].name)
    python = " ".join(expression.replace("&&", " and ").replace("||", " or ").split())
    try:
        return str(_evaluate(ast.parse(python, mode="eval").body))
    except (SyntaxError, ValueError, ZeroDivisionError, MemoryError):
        return script.unknown(OUTPUT)


def _operand(script: Script, name: str) -> str:
    return f"({script.value(name) or script.unknown(f'${name}')})"


def _evaluate(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(constant)):
            value: Any = constant
        case ast.BoolOp(op=joint, values=parts):
            value = (all if isinstance(joint, ast.And) else any)(map(_evaluate, parts))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(left), _evaluate(right))
        case _:
            raise ValueError("not whole-number arithmetic")
    if not 0 <= value < 2**63:  # outside this range the shell rounds and wraps as Python does not
        raise ValueError("out of range")
    return int(value)


def is_nonzero(script: Script, expression: str) -> Truth:
    value = calculate(script, expression)
    return None if unknowns(value) else value != "0"


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def any_of(truths: Iterable[Truth]) -> Truth:
    seen = set(truths)
    return True if True in seen else None if None in seen else False


def holds(script: Script, words: list[str], *, patterns: bool) -> Truth:
    """Whether the words of a `test` hold. With `patterns`, as in `[[`, the right of a comparison is a glob."""
    return any_of(
        negated(any_of(negated(_primary(script, term, patterns)) for term in _parted(clause, "-a", "&&")))
        for clause in _parted(words, "-o", "||")
    )


def _parted(words: list[str], *joints: str) -> list[list[str]]:
    return [list(part) for is_joint, part in groupby(words, joints.__contains__) if not is_joint]


def _primary(script: Script, words: list[str], patterns: bool) -> Truth:
    if words[0] == "!" and len(words) > 1:
        return negated(_primary(script, words[1:], patterns))
    found = [each for word in words for each in unknowns(word)]
    if words[0] in ("-z", "-n") and len(words) == 2 and found and words[1] == str(found[0]):
        name = found[0].name.removeprefix("$")
        if script.lookup(name) is None and found[0].name != OUTPUT:  # as `${X:-default}` is read
            script.defaulted.setdefault(name, "")
            return words[0] == "-z"
    if found:
        script.last_unknown = found[0].name
        return None
    match words:
        case [word] | ["-n", word]:
            return bool(word)
        case ["-z", word]:
            return not word
        case [left, "=" | "==" | "!=" as sign, right]:
            return (fnmatchcase(left, right) if patterns else left == right) == (sign != "!=")
        case [left, sign, right] if sign in _COMPARISONS:
            return is_nonzero(script, f"{left} {_COMPARISONS[sign]} {right}")
    return None
