"""Shell text as commands and words, with quotes and expansions still in place. Nothing is run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_CLOSERS = {"(": ")", "{": "}", '"': '"', "`": "`"}
_HEREDOC = re.compile(r"<<-?\s*\\?(['\"]?)(\w+)\1")
_PLAIN = re.compile(r"[^\s'\"`$\\;&|()<]+")
_ARRAY = re.compile(r"[A-Za-z_]\w*\+?=")


class ShellError(ValueError):
    def __init__(self, text: str, position: int, problem: str) -> None:
        super().__init__(f"line {text.count(chr(10), 0, position) + 1}: {problem}")


@dataclass
class Command:
    words: list[str] = field(default_factory=list)
    items: list[str] | None = None  # of an array that the last word, `NAME=`, is given
    after: str = ""  # `&&` or `||`, if it runs only as the command before it turns out


def end_of(text: str, start: int) -> int:
    """The position after the quoted string or bracketed expansion that opens at `start`."""
    if text[start] == "'":
        if (end := text.find("'", start + 1)) < 0:
            raise ShellError(text, start, "a quote is never closed")
        return end + 1
    closer, position = _CLOSERS[text[start]], start + 1
    while position < len(text):
        character = text[position]
        if character == closer:
            return position + 1
        if character == "\\":
            position += 2
        elif text.startswith(("$(", "${"), position):
            position = end_of(text, position + 1)
        elif closer in ")}" and (character in "'\"" or (character == "(" and closer == ")")):
            position = end_of(text, position)
        else:
            position += 1
    raise ShellError(text, start, f"a {text[start]} is never closed")


def _tokens(text: str) -> Iterator[tuple[bool, str]]:
    """Each token, and whether it is an operator. Comments and here-documents are dropped."""
    position, word, heredoc = 0, "", ""
    while position < len(text):
        character, end = text[position], position + 1
        if character == "#" and not word:
            position = found if (found := text.find("\n", position)) >= 0 else len(text)
            continue
        if text.startswith("\\\n", position):
            position += 2
            continue
        if character.isspace() or character in ";&|()":
            if word:
                yield False, word
            if character == "(" and _ARRAY.fullmatch(word):
                character = "=("
            elif text.startswith(("&&", "||"), position):
                character, end = character * 2, end + 1
            if character == "\n" and heredoc:
                last = re.compile(rf"^[ \t]*{heredoc}[ \t]*$", re.MULTILINE).search(text, end)
                end, heredoc = last.end() if last else len(text), ""
            if character == "\n" or not character.isspace():
                yield True, character
            word = ""
        else:
            if character in "'\"`":
                end = end_of(text, position)
            elif text.startswith(("$(", "${"), position):
                end = end_of(text, position + 1)
            elif character == "\\":
                end += 1
            elif text.startswith("<<<", position):
                end += 2
            elif match := _HEREDOC.match(text, position):
                heredoc, end = match[2], match.end()
            elif match := _PLAIN.match(text, position):
                end = match.end()
            word += text[position:end]
        position = end
    if word:
        yield False, word


def commands(text: str) -> Iterator[Command]:
    command = Command()
    for is_operator, token in _tokens(text):
        if not is_operator:
            (command.words if command.items is None else command.items).append(token)
        elif token == "=(":
            command.items = []
        elif command.items is not None and token != ")":
            continue
        elif token in ("&&", "||") and "[[" in command.words and "]]" not in command.words:
            command.words.append(token)
        elif command.words:
            yield command
            command = Command(after=token if token in ("&&", "||") else "")
        elif token in ("&&", "||"):
            command.after = token
    if command.items is not None:
        raise ShellError(text, len(text), f"the array {command.words[-1].rstrip('+=')} is never closed")
    if command.words:
        yield command
