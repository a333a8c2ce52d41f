"""What a shell script would run, found by following its plain assignments. Nothing is run.

What only running it could tell (an argument, the environment, a command's output, a branch on those) stays in the text
as an *unknown*, which carries the variable's name.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from planner.targets.importing.shell_syntax import Command, commands, end_of

MAX_CHARACTERS = 2**22  # of all expansions together: a few lines can double a value without end
_UNKNOWN = re.compile("\0([^\0]*)\0")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_PARAMETER = re.compile(r"(\w+|[@*])(\[[@*]\])?(?:(:?[-=?+])(.*))?", re.DOTALL)
_BARE = re.compile(r"\$([A-Za-z_]\w*|[\d@*])")
_DECLARATIONS = ("export", "declare", "readonly", "local", "typeset")
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}  # fmt: skip
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq, "==": operator.eq, "!=": operator.ne, "-eq": operator.eq, "-ne": operator.ne,
    "-lt": operator.lt, "-le": operator.le, "-gt": operator.gt, "-ge": operator.ge,
}  # fmt: skip


def unknown(name: str) -> str:
    return f"\0{name}\0"


def unknowns(text: str) -> list[str]:
    return _UNKNOWN.findall(text)


@dataclass
class _Branch:
    runs: bool | None  # None if only running the script would tell
    earlier_ran: bool | None = False


@dataclass
class Script:
    variables: dict[str, list[str]] = field(default_factory=dict)  # a plain value is an array of one
    commands: list[list[str]] = field(default_factory=list)  # those that run or may run, expanded
    defaulted: dict[str, str] = field(default_factory=dict)  # variables that the environment could override
    characters: int = 0

    def value(self, name: str) -> str:
        return " ".join(self.variables.get(name, ()))


def read_script(text: str) -> Script:
    """Raises ValueError for text that is not shell."""
    script, branches = Script(), [_Branch(True)]
    status: bool | None = None  # of the last command, where it was a test
    for command in commands(text.replace("\0", "")):
        _follow_keywords(command.words, branches, status)
        states = [branch.runs for branch in branches]
        if command.after:
            states.append(None if status is None else status == (command.after == "&&"))
        if command.words and False not in states:
            status = _run(script, command, certain=None not in states)
            status = None if None in states[len(branches) :] else status
    return script


def _follow_keywords(words: list[str], branches: list[_Branch], status: bool | None) -> None:
    """Take the keywords off the front of a command, opening and closing branches."""
    while words and words[0] in ("if", "elif", "then", "else", "fi", "do", "done", "case", "esac", "{", "}"):
        keyword, branch = words.pop(0), branches[-1]
        if keyword in ("if", "do", "case", "{"):
            branches.append(_Branch(True if keyword == "if" else None))
        elif len(branches) == 1:
            continue
        elif keyword in ("fi", "done", "esac", "}"):
            branches.pop()
        elif keyword == "then":
            branch.runs = False if branch.earlier_ran or status is False else None
            branch.runs = True if status and branch.earlier_ran is False else branch.runs
            branch.earlier_ran = branch.earlier_ran or status or (None if branch.earlier_ran is None else status)
        elif keyword == "else":
            branch.runs = None if branch.earlier_ran is None else not branch.earlier_ran
        else:
            branch.runs = not branch.earlier_ran


def _run(script: Script, command: Command, certain: bool) -> bool | None:
    words = command.words
    if words[0] in _DECLARATIONS:
        words = [word for word in words if _ASSIGNMENT.match(word)]
    while words and (match := _ASSIGNMENT.fullmatch(words[0])):
        name, appends, raw = match.groups()
        words = words[1:]
        is_array = command.items is not None and not words
        value = _fields(script, command.items or []) if is_array else [_text(script, raw)]
        if appends:
            value = [*script.variables.get(name, ()), *value] if is_array else [script.value(name) + value[0]]
        script.variables[name] = value if certain else _perhaps(script, name, value)
    if words and words[0] in ("[", "[[", "test"):
        return _test([_text(script, word) for word in words[1:] if word not in ("]", "]]")])
    if words[:1] == ["unset"] and certain:
        script.variables |= {name: [] for name in words[1:]}
    elif words:
        script.commands.append(_fields(script, words))
    return None


def _perhaps(script: Script, name: str, value: list[str]) -> list[str]:
    """After an assignment that may not run. A list of flags that it only adds to keeps what it surely holds."""
    old, new = script.value(name), " ".join(value)
    if old == new:
        return value
    if "--" in old and new.startswith(old):
        return [*script.variables[name], unknown(f"${name}")]
    return [unknown(f"${name}")]


def _test(words: list[str]) -> bool | None:
    if any(map(unknowns, words)):
        return None
    if len(words) == 2 and words[0] in ("-z", "-n"):
        return bool(words[1]) == (words[0] == "-n")
    if len(words) == 3 and (compare := _COMPARISONS.get(words[1])):
        if not words[1].startswith("-"):
            return None if "*" in words[2] else compare(words[0], words[2])
        if words[0].isdecimal() and words[2].isdecimal():
            return compare(int(words[0]), int(words[2]))
    return None


def _text(script: Script, raw: str) -> str:
    return " ".join(_expand(script, raw, splits=False))


def _fields(script: Script, words: list[str]) -> list[str]:
    return [part for word in words for part in _expand(script, word, splits=True) if part]


def _expand(script: Script, raw: str, splits: bool, quoted: bool = False) -> list[str]:
    fields, position = [""], 0
    while position < len(raw):
        character, end = raw[position], position + 1
        parts = [character]
        if character == "\\" and (not quoted or raw[end : end + 1] in '\n$`"\\'):
            parts, end = [raw[end : end + 1].strip("\n")], end + 1
        elif character in "'\"" and not quoted:
            end = end_of(raw, position)
            inner = raw[position + 1 : end - 1]
            parts = [inner] if character == "'" else _expand(script, inner, splits=False, quoted=True)
        elif character == "`":
            parts, end = [unknown("`…`")], end_of(raw, position)
        elif raw.startswith(("${", "$("), position) or (bare := _BARE.match(raw, position)):
            if raw[end] in "{(":
                end = end_of(raw, end)
                parts = _substitute(script, raw[position + 1], raw[position + 2 : end - 1])
            elif bare:
                parts, end = _substitute(script, "{", bare[1]), bare.end()
            parts = re.split(r"\s+", " ".join(parts)) if splits else parts
        script.characters += sum(map(len, parts)) + len(parts)
        if script.characters > MAX_CHARACTERS:
            raise ValueError(f"its variables expand to more than {MAX_CHARACTERS:,} characters")
        fields[-1:] = [fields[-1] + "".join(parts[:1]), *parts[1:]]
        position = end
    return fields


def _substitute(script: Script, bracket: str, inner: str) -> list[str]:
    if bracket == "(":
        return [_arithmetic(script, inner[1:-1]) if inner.startswith("(") else unknown("$(…)")]
    if not (match := _PARAMETER.fullmatch(inner)):
        return [unknown("$" + re.split(r"[^\w#!]", inner)[0])]
    name, _, action, word = match.groups("")
    value = script.variables.get(name)
    if action.endswith("+"):
        return [unknown(f"${name}")] if value is None else [_text(script, word)] if any(value) else []
    if action.endswith(("-", "=")) and not any(value or ()):
        value = [_text(script, word)]
        script.defaulted[name] = value[0]
        if action.endswith("="):
            script.variables[name] = value
    if value is None:
        return [unknown(f"${name}")]
    # An unknown is named after the script's own variable, which is what the user can look up.
    return [unknown(f"${name}") if _UNKNOWN.fullmatch(item) and "…" in item else item for item in value]


def _arithmetic(script: Script, expression: str) -> str:
    text = re.sub(r"\0[^\0]*\0|[A-Za-z_]\w*", lambda name: _named(script, name[0]), _text(script, expression))
    if names := unknowns(text):
        return unknown(names[0])
    try:
        return str(_evaluate(ast.parse(text.strip(), mode="eval").body))
    except (SyntaxError, ValueError, ZeroDivisionError, MemoryError):
        return unknown("$((…))")


def _named(script: Script, name: str) -> str:
    return name if name.startswith("\0") else script.value(name) or unknown(f"${name}")


def _evaluate(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int) and node.value < 2**63:
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        return _ARITHMETIC[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    raise ValueError("not whole-number arithmetic")
