"""The state of a script as it is followed, and what is known of it afterwards."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from planner.targets.importing.shell.unknown import OUTPUT, Unknown

MAX_CHARACTERS = 2**22  # of all expansions together: a few lines can double a value without end
ARGUMENTS = "@"  # the variable that holds the positional parameters; absent if the user gave none


@dataclass(frozen=True)
class Command:
    words: list[str]
    variables: Mapping[str, list[str]]  # as they stood when it ran
    line: int


@dataclass
class Script:
    variables: dict[str, list[str]] = field(default_factory=dict)  # a plain value is an array of one
    given: Mapping[str, str] = field(default_factory=dict)  # the user's variables
    flag_lists: set[str] = field(default_factory=set)  # variables that collect flags, and so start empty
    commands: list[Command] = field(default_factory=list)  # those that run or may run, expanded
    exits: list[int] = field(default_factory=list)  # how many commands came before each `exit` that is reached
    defaulted: dict[str, str] = field(default_factory=dict)  # variables taken as unset, and the default that follows
    sourced: list[Path] = field(default_factory=list)
    not_followed: list[str] = field(default_factory=list)  # statements that may set any variable
    last_unknown: str = OUTPUT  # what the condition at hand depends on
    characters: int = 0

    def value(self, name: str) -> str:
        return " ".join(self.variables.get(name, ()))

    def lookup(self, name: str) -> list[str] | None:
        """A variable or positional parameter; None if it would come from outside the script."""
        arguments = self.variables.get(ARGUMENTS)
        if name in ("@", "*"):
            return arguments or []
        if name == "#":
            return [str(len(arguments or ()))]
        if name.isdecimal():
            return None if arguments is None or name == "0" else arguments[int(name) - 1 : int(name)]
        return self.variables.get(name, [] if name in self.flag_lists else None)

    def unknown(self, name: str) -> str:
        self.last_unknown = name
        return str(Unknown(name))

    def spend(self, characters: int) -> None:
        self.characters += characters
        if self.characters > MAX_CHARACTERS:
            raise ValueError(f"its variables and loops expand to more than {MAX_CHARACTERS:,} characters")


def parse(text: str) -> Node:
    return Parser(Language(tree_sitter_bash.language())).parse(f"{text}\n".encode(errors="replace")).root_node


def text_of(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def line_of(node: Node) -> int:
    return node.start_point[0] + 1
