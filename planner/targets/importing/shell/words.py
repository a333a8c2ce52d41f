"""The shell's expansion of words: quotes, parameters, arithmetic and field splitting."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from tree_sitter import Node

from planner.targets.importing.shell.arithmetic import calculate
from planner.targets.importing.shell.script import Script, text_of
from planner.targets.importing.shell.unknown import OUTPUT, unknowns

Word = list[Node]
_EXPANDED = (
    "string", "raw_string", "ansi_c_string", "simple_expansion", "expansion", "arithmetic_expansion",
    "command_substitution", "process_substitution", "brace_expression",
)  # fmt: skip
_BREAK = "\0"  # between two fields
_QUOTED = "\1"  # keeps a field that is empty
_ESCAPE_OR_PARAMETER = re.compile(r"\\(.)|\$([A-Za-z_]\w*|\d)", re.DOTALL)


def words_of(nodes: Iterable[Node]) -> list[Word]:
    """The nodes, with those that touch put together: the grammar parts some words that the shell does not."""
    words: list[Word] = []
    for node in nodes:
        if words and _touches(words[-1][-1], node):
            words[-1].append(node)
        elif node.type != "comment":
            words.append([node])
    return words


def _touches(before: Node, node: Node) -> bool:
    gap = node.start_byte - before.end_byte
    return gap == 0 or (gap == len("\\\n") and node.start_point[1] == 0)


def fields(script: Script, words: Iterable[Word]) -> list[str]:
    """The arguments that these words become."""
    texts = (_expand(script, _segments(word), splits=True) for word in words)
    return [part.replace(_QUOTED, "") for text in texts for part in text.split(_BREAK) if part]


def joined(script: Script, word: Sequence[Node]) -> str:
    """A word as one text, as in an assignment."""
    return _plain(_expand(script, _segments(word), splits=False))


def pattern(script: Script, word: Sequence[Node]) -> str:
    """A word as a glob, in which quoted text stands for itself."""
    parts = [part for node in word for part in (node.children if node.type == "concatenation" else [node])]
    return "".join(
        glob.escape(joined(script, [part])) if "string" in part.type else joined(script, [part]) for part in parts
    )


def here_document(script: Script, redirect: Node) -> str:
    """The text of a here-document, which is expanded unless its delimiter is quoted."""
    parts = {each.type: each for each in redirect.children}
    if not (body := parts.get("heredoc_body")):
        return ""
    if not text_of(parts["heredoc_start"]).isidentifier():
        return text_of(body)
    return _plain(_expand(script, _segments([body]), splits=False, quoted=True))


def between(script: Script, node: Node) -> str:
    """The text between a node's brackets, expanded."""
    return _plain(_expand(script, _inside(node, 1, -1), splits=False))


def _plain(text: str) -> str:
    return text.replace(_BREAK, " ").replace(_QUOTED, "")


def _segments(nodes: Iterable[Node]) -> Iterator[str | Node]:
    """Literal text, and the nodes that are expanded."""
    for node in nodes:
        text = text_of(node)
        if node.type in _EXPANDED:
            yield text.removesuffix(_own_text(node))
            yield node
        elif node.children:
            yield from _inside(node, 0, None)
        else:
            yield text


def _own_text(node: Node) -> str:
    """A node's text, less the space and line continuations before it, which it takes in inside a string."""
    return text_of(node).lstrip(" \t\n\\")


def _inside(node: Node, first: int, last: int | None) -> Iterator[str | Node]:
    """The segments of `children[first:last]`, with all the text up to their neighbours."""
    source = node.text or b""
    position = node.children[first - 1].end_byte - node.start_byte if first else 0
    for child in node.children[first:last]:
        yield source[position : child.start_byte - node.start_byte].decode(errors="replace")
        yield from _segments([child])
        position = child.end_byte - node.start_byte
    end = len(source) - (len(node.children[last].type) if last else 0)
    yield source[position:end].decode(errors="replace")


def _expand(script: Script, segments: Iterable[str | Node], *, splits: bool, quoted: bool = False) -> str:
    def spread(values: list[str]) -> str:
        script.spend(sum(map(len, values)) + len(values))
        return re.sub(r"\s+", _BREAK, " ".join(values)) if splits else _BREAK.join(values)

    def literal(match: re.Match[str]) -> str:
        if match[2]:
            return spread(_variable(script, match[2]))
        return match[0] if quoted and match[1] not in '\n$`"\\' else match[1].strip("\n")

    parts = []
    for is_text, run in groupby(segments, lambda segment: isinstance(segment, str)):
        if is_text:
            parts.append(_ESCAPE_OR_PARAMETER.sub(literal, "".join(map(str, run))))
            continue
        for node in (each for each in run if isinstance(each, Node)):
            if node.type == "string":
                inner = _expand(script, _inside(node, 1, -1), splits=False, quoted=True)
                parts.append(inner if "@" in text_of(node) else _QUOTED + inner)  # an empty array gives no field
            elif node.type in ("raw_string", "ansi_c_string"):
                parts.append(_QUOTED + _own_text(node).removeprefix("$")[1:-1])
            else:
                parts.append(spread(_values(script, node)))
    return "".join(parts)


def _variable(script: Script, name: str) -> list[str]:
    value = script.lookup(name)
    if value is None:
        return [script.unknown(f"${name}")]
    return value if name == "@" else [" ".join(value)] if name == "*" else value[:1]


def _values(script: Script, node: Node) -> list[str]:
    if node.type == "simple_expansion":
        name = _own_text(node)[1:]
        if name[:1].isdecimal():  # $10 is $1 and a 0
            return ["".join(_variable(script, name[0])) + name[1:]]
        return _variable(script, name)
    if node.type == "expansion":
        return _parameter(script, node)
    if node.type == "arithmetic_expansion":
        return [calculate(script, between(script, node))]
    return [_output(script, node)]


def _output(script: Script, node: Node) -> str:
    """A command's output, where it is only arithmetic or an echo."""
    if node.type == "command_substitution" and node.named_child_count == 1 and not node.has_error:
        inner = node.named_children[0]
        if _own_text(node).startswith("$((") and text_of(node).endswith("))"):
            return calculate(script, between(script, node)[1:-1])
        commands = inner.named_children if inner.type == "pipeline" else [inner]
        match [fields(script, words_of(each.children)) if each.type == "command" else [] for each in commands]:
            case [["expr", *terms]] | [["echo", *terms], ["bc"]]:
                return calculate(script, " ".join(terms))
            case [["echo", first, *rest]] if first not in ("-n", "-e"):
                return " ".join([first, *rest])
    return script.unknown(OUTPUT)


def _parameter(script: Script, node: Node) -> list[str]:
    """`${NAME}`, an array's items or length, and the forms that give a default or change letter case."""
    parts = node.children[1:-1]
    if len(parts) == 2 and parts[0].type == "#" and text_of(parts[1]).endswith(("[@]", "[*]")):
        items = script.lookup(text_of(parts[1])[:-3])
        return [script.unknown(OUTPUT) if items is None or unknowns(" ".join(items)) else str(len(items))]
    if not parts or not parts[0].is_named or node.has_error:
        return [script.unknown(OUTPUT)]
    name, _, index = text_of(parts[0]).removesuffix("]").partition("[")
    value = _items(script, name, index.strip('"'))
    action = parts[1].type if len(parts) > 1 else ""
    is_unset = value is None or (action.startswith(":") and not any(value))
    if action in ("-", ":-", "=", ":=") and is_unset:
        default = _plain(_expand(script, _inside(node, 3, -1), splits=False))
        if value is None:
            script.defaulted[name] = default
        if action.endswith("="):
            script.variables[name] = [default]
        return [default]
    if action in ("+", ":+"):
        if value is None:
            script.defaulted.setdefault(name, "")
        return [] if is_unset else [_plain(_expand(script, _inside(node, 3, -1), splits=False))]
    if value is None:
        return [script.unknown(f"${name}")]
    if action in ("", "-", ":-", "=", ":=", "?", ":?"):
        return value
    if action in (",,", "^^") and not unknowns(" ".join(value)):
        return [item.lower() if action == ",," else item.upper() for item in value]
    if action == ":" and name == "@" and len(parts) == 3 and text_of(parts[2]).isdecimal():
        return value[max(int(text_of(parts[2])) - 1, 0) :]
    return [script.unknown(OUTPUT)]


def _items(script: Script, name: str, index: str) -> list[str] | None:
    value = script.lookup(name)
    if value is None or "@" in (name, index):
        return value
    if "*" in (name, index):
        return [" ".join(value)]
    place = calculate(script, re.sub(r"[${}]", "", index) or "0")
    return [place] if unknowns(place) else value[int(place) : int(place) + 1]
