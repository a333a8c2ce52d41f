"""YAML to values and back."""

from __future__ import annotations

import io
import warnings
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError, YAMLFutureWarning, YAMLWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

Version = tuple[int, int]

MAX_REPEATED_VALUES = 100_000  # that aliases may add to a document
_TAG = "tag:yaml.org,2002:"


def parse_yaml(text: str, version: Version = (1, 2)) -> Any:
    """The document's values, with dates and names as they were typed. Raises ValueError with the cause."""
    yaml = YAML(typ="safe", pure=True)
    yaml.version = version
    try:
        with warnings.catch_warnings():
            for category in (YAMLWarning, YAMLFutureWarning):
                warnings.simplefilter("ignore", category)
            if (root := yaml.compose(text)) is None:
                return None
            for node in _expanded(root, len(text) + MAX_REPEATED_VALUES):
                _keep_text(node)
            return yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        line = f", at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise ValueError(f"{cause:.200}{line}") from None
    except (YAMLError, AssertionError, KeyError, TypeError) as error:  # the last three are for odd tags and directives
        raise ValueError(str(error)) from None


def _expanded(root: Node, most: int) -> list[Node]:
    """Every node, as often as aliases repeat it. A few lines of nested aliases can stand for billions."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, MappingNode):
            nodes += [each for pair in node.value for each in pair]
        elif not isinstance(node, ScalarNode):
            nodes += node.value
        if len(nodes) > most:
            raise ValueError(f"its aliases (*name) repeat over {MAX_REPEATED_VALUES:,} values")
    return nodes


def _keep_text(node: Node) -> None:
    """YAML 1.2's core schema has no dates, and a name such as 1.10 is no number."""
    if node.tag == f"{_TAG}timestamp":
        node.tag = f"{_TAG}str"
    for key, value in node.value if isinstance(node, MappingNode) else ():
        if key.value == "name" and isinstance(value, ScalarNode) and value.tag != f"{_TAG}null":
            value.tag = f"{_TAG}str"


def to_yaml(document: Any) -> str:
    """YAML that trainers, which read version 1.1, understand as we do: `no` and `4:1` are quoted."""
    yaml = YAML(typ="safe", pure=True)
    yaml.version = (1, 1)
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue().removeprefix("%YAML 1.1\n---\n")
