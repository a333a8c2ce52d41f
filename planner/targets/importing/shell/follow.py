"""Follows a script's statements. Where a condition is unknown, both sides are followed and their variables merged."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from tree_sitter import Node

from planner.files import read_text
from planner.targets.importing.shell.arithmetic import Truth, any_of, calculate, holds, is_nonzero, negated
from planner.targets.importing.shell.script import ARGUMENTS, Command, Script, line_of, parse, text_of
from planner.targets.importing.shell.unknown import MARK, OUTPUT, Unknown, either, readable, unknowns
from planner.targets.importing.shell.words import between, fields, here_document, joined, pattern, words_of

MAX_ROUNDS = 256  # of one loop
STATEMENT_CHARACTERS = 200  # what a statement costs of the script's budget, so that nested loops end soon
_FLAG_LIST = re.compile(r"""\b([A-Za-z_]\w{0,99})\+?=["'(][\s\\"]*(?:\$\{?\1\}?[\s\\]*)?--""")
_UPDATE = re.compile(r"\s*([A-Za-z_]\w*)\s*(?:(\+\+|--)\s*|([-+*/]?)=(?!=)(.*))", re.DOTALL)
_PLACEHOLDER = re.compile(r"(?<=\w=)<[\w /.-]{1,200}>")  # as in DATA=<your path>, which examples leave to be filled in
_INLINE_COMMENT = re.compile(r"`#[^`\n]{0,500}`")  # among continued lines; the grammar reads on past its end
_VALUES = ("command_substitution", "expansion", "arithmetic_expansion")
_SHELLS = ("bash", "sh", "zsh")


class _Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""


def read_script(
    text: str, folder: Path | None = None, arguments: Sequence[str] | None = None, given: Mapping[str, str] = {}
) -> Script:
    """The script's variables and commands. Raises ValueError for text that is not shell.

    Files that it sources are looked for in `folder`. `given` is its environment, which also stands in for a value that
    only running would tell.
    """
    script = Script({name: [value] for name, value in given.items()}, given)
    if arguments is not None:
        script.variables[ARGUMENTS] = list(arguments)
    text = _PLACEHOLDER.sub(str(Unknown(OUTPUT)), re.sub("[\0\1\ue000\ue001]", "", text))
    with suppress(_Jump):
        _Follower(script, folder).text(text)
    return script


class _Follower:
    def __init__(self, script: Script, folder: Path | None) -> None:
        self.script = script
        self.folder = folder
        self.functions: dict[str, Node] = {}
        self.shadowed: list[dict[str, list[str] | None]] = []  # for each running function, what its locals hide
        self.wrapper: list[str] = []  # the words before `bash -c`, such as srun's
        self.doubts = 0  # unknown conditions around the statement at hand

    def text(self, text: str) -> Truth:
        self.script.spend(len(text))
        self.script.flag_lists |= set(_FLAG_LIST.findall(text))
        root = parse(_INLINE_COMMENT.sub("", text))
        if broken := next(_errors(root), None):
            raise ValueError(f"line {line_of(broken)} is not valid shell, near {readable(text_of(broken))[:40]!r}")
        return self.block(root.children)

    def block(self, nodes: Sequence[Node]) -> Truth:
        """The status of the last statement."""
        status: Truth = True
        for node in nodes:
            if node.is_named and node.type != "comment":
                status = self.statement(node)
        return status

    def statement(self, node: Node, more: Sequence[Node] = ()) -> Truth:
        """`more` are a command's words that stand after a redirection."""
        self.script.spend(STATEMENT_CHARACTERS)
        parts = node.children
        match node.type:
            case "command":
                return self.command([*parts, *more])
            case "variable_assignment":
                self.assign(node)
            case "declaration_command":
                self.declare(node)
            case "unset_command":
                self.script.variables |= {text_of(name): [] for name in parts[1:]}
            case "redirected_statement":
                if text_of(parts[0]).partition(" ")[0] in ("sbatch", *_SHELLS):
                    self.nested(here_document(self.script, parts[-1]), [])
                late = [word for each in parts[1:] for word in each.children_by_field_name("destination")[1:]]
                return self.statement(parts[0], late)
            case "function_definition":
                self.functions[text_of(node.child_by_field_name("name"))] = node.named_children[-1]
            case "negated_command":
                return negated(self.block(parts))
            case "test_command" | "compound_statement" if parts[0].type == "((":
                return self.let(between(self.script, node))
            case "test_command":
                return self.test(parts)
            case "list":
                return self.chain(node)
            case "if_statement":
                self.conditional(parts)
            case "case_statement":
                subject = joined(self.script, node.children_by_field_name("value"))
                self.case(subject, [each for each in parts if each.type == "case_item"])
            case "for_statement" | "while_statement" | "c_style_for_statement":
                self.loop(node)
            case "subshell" | "pipeline":
                before = dict(self.script.variables)
                self.block(parts)
                self.script.variables = before
                return None
            case "compound_statement" | "do_group" | "variable_assignments":
                return self.block(parts)
        return True

    def test(self, parts: Sequence[Node]) -> Truth:
        has_patterns = parts[0].type == "[["
        words: list[str] = []
        for word in words_of(_operands(parts[1:-1])):
            is_pattern = has_patterns and words[-1:] in (["="], ["=="], ["!="])
            words.append((pattern if is_pattern else joined)(self.script, word))
        return holds(self.script, words, patterns=has_patterns)

    def branch(self, truth: Truth, then: Callable[[], object], otherwise: Callable[[], object] = tuple) -> None:
        if truth is not None:
            (then if truth else otherwise)()
            return
        script = self.script
        cause = script.last_unknown
        before = script.variables
        outcomes = []
        self.doubts += 1
        for side in (then, otherwise):
            script.variables = dict(before)
            try:
                side()
            except _Jump as jump:
                if jump.args == ("exit",):
                    continue
                script.not_followed += [f"{jump} on {cause}"] * (script.variables != before)
            outcomes.append(script.variables)
        self.doubts -= 1
        one, other = (outcomes * 2 or [before, before])[:2]
        script.variables = {name: either(one.get(name, []), other.get(name, []), cause) for name in one | other}
        for name in script.variables:
            if script.variables[name] != before.get(name):
                self.store(name, script.variables[name])

    def decide(self, nodes: Sequence[Node]) -> Truth:
        self.script.last_unknown = OUTPUT
        return self.block(nodes)

    def chain(self, node: Node) -> Truth:
        """`a && b` or `a || b`. A plain command on the left, such as `cd`, is taken to succeed."""
        left, right = node.named_children[0], node.named_children[-1]
        needs_success = any(each.type == "&&" for each in node.children)
        first = self.decide([left])
        is_plain = left.type in ("command", "redirected_statement") and text_of(left).startswith(("cd ", "mkdir "))
        runs = (first if needs_success else negated(first)) if not is_plain else needs_success
        second: list[Truth] = []
        self.branch(runs, lambda: second.append(self.statement(right)))
        if runs is None:
            return second[0] if second == [not needs_success] else None
        return second[0] if runs else not needs_success

    def conditional(self, parts: Sequence[Node]) -> None:
        """The nodes of an `if` or an `elif`, and the clauses after it."""
        clauses = [each for each in parts if each.type in ("elif_clause", "else_clause")]
        own = [each for each in parts if each not in clauses]
        then = next((place for place, each in enumerate(own) if each.type == "then"), 0)
        self.branch(
            self.decide(own[:then]),
            lambda: self.block(own[then:]),
            lambda: self.conditional([*clauses[0].children, *clauses[1:]]) if clauses else None,
        )

    def case(self, subject: str, items: Sequence[Node]) -> None:
        if not items:
            return
        patterns = items[0].children_by_field_name("value")
        globs = [pattern(self.script, word) for word in words_of(patterns)]
        truths = (glob == "*" or (None if unknowns(subject + glob) else fnmatchcase(subject, glob)) for glob in globs)
        if found := unknowns(subject):
            self.script.last_unknown = found[0].name
        body = [each for each in items[0].children if each not in patterns]
        self.branch(any_of(truths), lambda: self.block(body), lambda: self.case(subject, items[1:]))

    def loop(self, node: Node) -> None:
        body = node.children_by_field_name("body")
        for _, truth in zip(range(MAX_ROUNDS), self.rounds(node), strict=False):
            before = dict(self.script.variables)
            try:
                self.branch(truth, lambda: self.block(body))
            except _Jump as jump:
                if jump.args == ("break",):
                    return
                if jump.args != ("continue",):
                    raise
            if not truth or (node.type == "while_statement" and self.script.variables == before):
                return
        self.branch(None, lambda: self.block(body))

    def rounds(self, node: Node) -> Iterator[Truth]:
        """Before each round of a loop, whether it runs."""
        script = self.script
        if node.type == "while_statement":
            while True:
                truth = self.decide(node.children_by_field_name("condition"))
                yield negated(truth) if node.children[0].type == "until" else truth
        if node.type == "c_style_for_statement":
            counter = re.search(r"[A-Za-z_]\w*", text_of(node).removeprefix("for"))
            self.store(counter[0] if counter else "", [script.unknown(OUTPUT)])
            yield None
        words = words_of(node.children_by_field_name("value"))
        for item in fields(script, words) if words else script.lookup(ARGUMENTS) or []:
            self.store(text_of(node.child_by_field_name("variable")), [item])
            yield None if unknowns(item) else True
        yield False

    def store(self, name: str, value: list[str]) -> None:
        if name in self.script.given and unknowns(" ".join(value)):
            value = [self.script.given[name]]
        # A command's output is named after the variable, which is what the user can supply.
        named = str(Unknown(f"${name}"))
        self.script.variables[name] = [item.replace(str(Unknown(OUTPUT)), named) for item in value]

    def assign(self, node: Node) -> None:
        name, subscript, _ = text_of(node.children[0]).partition("[")
        old = self.script.variables.get(name, []) if node.children[1].type == "+=" else []
        rest = node.children[2:]
        if subscript:
            self.store(name, [self.script.unknown(OUTPUT)])
        elif rest and rest[0].type == "array":
            self.store(name, [*old, *fields(self.script, words_of(rest[0].children[1:-1]))])
        else:
            self.store(name, ["".join(old[:1]) + joined(self.script, rest), *old[1:]])

    def declare(self, node: Node) -> None:
        for each in node.named_children:
            name = text_of(each).partition("=")[0]
            if node.children[0].type == "local" and self.shadowed:
                self.shadowed[-1].setdefault(name, self.script.variables.get(name))
            if each.type == "variable_assignment":
                self.assign(each)
            elif each.type != "variable_name" and not name.startswith("-"):
                variable, equals, value = joined(self.script, [each]).partition("=")
                if unknowns(variable):
                    self.script.not_followed.append(text_of(node))
                elif equals:
                    self.store(variable, [value])

    def let(self, expression: str) -> Truth:
        if not (update := _UPDATE.fullmatch(expression)):
            return is_nonzero(self.script, expression)
        name, step, sign, value = update.groups("")
        formula = f"{name} {step[0]} 1" if step else f"{name} {sign} ({value})" if sign else value
        self.store(name, [calculate(self.script, formula)])
        return None

    def command(self, parts: Sequence[Node]) -> Truth:
        assignments = [each for each in parts if each.type == "variable_assignment"]
        nodes = [each for each in parts if each not in assignments and not each.type.endswith("_redirect")]
        words = fields(self.script, words_of(nodes))
        hidden = {name: self.script.variables.get(name) for name in (text_of(each.children[0]) for each in assignments)}
        self.block(assignments)
        if not words:
            return True
        status = self.call(words, line_of(parts[0]))
        self.restore(hidden)
        return status

    def restore(self, hidden: Mapping[str, list[str] | None]) -> None:
        merged = {**self.script.variables, **hidden}
        self.script.variables = {name: value for name, value in merged.items() if value is not None}

    def call(self, words: list[str], line: int) -> Truth:
        script = self.script
        match words:
            case [name, *arguments] if name in self.functions:
                self.function(self.functions[name], arguments)
            case ["true" | ":" | "false" as name, *_]:
                return name != "false"
            case ["exit", *_] if not self.doubts:
                script.exits.append(len(script.commands))  # it may only guard against a missing argument
            case ["exit" | "return" | "break" | "continue" as name, *_]:
                raise _Jump(name)
            case ["test", *operands]:
                return holds(script, operands, patterns=False)
            case ["let", *expressions]:
                for expression in expressions:
                    self.let(expression)
            case ["shift", *count] if ARGUMENTS in script.variables and "".join(count or "1").isdecimal():
                script.variables[ARGUMENTS] = script.variables[ARGUMENTS][int("".join(count or "1")) :]
            case ["set", "--", *arguments]:
                script.variables[ARGUMENTS] = arguments
            case ["getopts", *_] if not script.lookup(ARGUMENTS):
                return False
            case ["read" | "getopts" | "mapfile" | "readarray", *names] | ["printf", "-v", *names]:
                for name in filter(str.isidentifier, names):
                    self.store(name, [script.unknown(OUTPUT)])
            case ["eval", *rest]:
                script.not_followed += [f"eval {readable(rest[0])}"] if MARK.fullmatch(" ".join(rest)) else []
                return self.text(" ".join(rest))
            case ["source" | ".", name, *_]:
                self.source(name)
            case ["echo" | "printf", *_]:
                return True
            case _:
                self.program(words, line)
                if found := unknowns(words[0]):
                    script.last_unknown = found[0].name
        return None

    def function(self, body: Node, arguments: list[str]) -> None:
        self.shadowed.append({ARGUMENTS: self.script.variables.get(ARGUMENTS)})
        self.script.variables[ARGUMENTS] = arguments
        try:
            self.statement(body)
        except _Jump as jump:
            if jump.args != ("return",):
                raise
        finally:
            self.restore(self.shadowed.pop())

    def source(self, name: str) -> None:
        tail = Path(MARK.split(name)[-1].lstrip("/"))
        places = (self.folder / tail, self.folder / tail.name) if self.folder else ()
        if found := next((place for place in places if len(tail.name) < 256 and place.is_file()), None):
            self.script.sourced.append(found)
            with suppress(_Jump):
                self.text(read_text(found))
        else:
            self.script.not_followed.append(f"source {readable(name)}")

    def nested(self, text: str, wrapper: list[str]) -> None:
        """Follows a text that is handed to another shell."""
        outer = self.wrapper
        before = dict(self.script.variables)
        self.wrapper = [*outer, *wrapper]
        with suppress(_Jump):
            self.text(text)
        self.wrapper = outer
        self.script.variables = before

    def program(self, words: list[str], line: int) -> None:
        """Records a command, or follows the one that it hands on as a string."""
        for place, word in enumerate(words[2:], start=2):
            is_shell = re.fullmatch(r"-\w*c", words[place - 1]) and any(
                Path(each).name in _SHELLS for each in words[max(place - 4, 0) : place]
            )
            if is_shell or " --" in " ".join(word.split()).partition(".py ")[2]:
                self.nested(word, words[:place])
                return
        self.script.commands.append(Command([*self.wrapper, *words], dict(self.script.variables), line))


def _operands(nodes: Sequence[Node]) -> Iterator[Node]:
    """A test's words in order: the grammar nests them by other rules than the shell's."""
    for node in nodes:
        yield from _operands(node.children) if node.type.endswith("_expression") else [node]


def _errors(node: Node) -> Iterator[Node]:
    """The syntax errors, but for those inside a one-line value that is taken as unknown anyway."""
    if node.is_error or node.is_missing:
        yield node
    elif node.has_error and not (node.type in _VALUES and node.start_point[0] == node.end_point[0]):
        for child in node.children:
            yield from _errors(child)
