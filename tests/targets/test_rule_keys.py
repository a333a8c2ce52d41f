"""Every rule declares exactly the layout keys that its code reads, and the search lets no other mistake pass."""

import ast
import inspect
import textwrap
from dataclasses import fields, replace

import pytest

from planner.cluster.load import load_cluster
from planner.model.load import load_model
from planner.plan.job import Job
from planner.plan.layout import Layout
from planner.targets.registry import TARGETS
from planner.targets.target import Case, PartialLayout, Rule, reads

KEYS = {field.name for field in fields(Layout)}
RULES = {rule: f"{name}-{rule.check.__name__}" for name, target in TARGETS.items() for rule in target.rules}


def keys_read(function, names=("layout", "case.layout")):
    """The attributes that a function's source takes from the layout, through its helpers and the layout's own."""
    found = set()
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in names:
            if node.attr in KEYS:
                found.add(node.attr)
            else:
                derived = getattr(Layout, node.attr)
                found |= keys_read(getattr(derived, "fget", derived), ("self",))
        elif isinstance(node, ast.Call) and {"case", *names} & set(map(ast.unparse, node.args)):
            helper = eval(ast.unparse(node.func), function.__globals__)
            found |= keys_read(helper.check if isinstance(helper, Rule) else helper)
    return found


@pytest.mark.parametrize("rule", RULES, ids=RULES.values())
def test_a_rule_declares_what_it_reads(rule):
    assert rule.keys == keys_read(rule.check)


def test_a_declared_key_must_exist():
    with pytest.raises(ValueError, match="zerro"):
        reads("zerro")


def decide(check, **keys):
    case = Case(load_model("gpt2"), load_cluster("dgx-h100"), Job(), Layout())
    target = replace(TARGETS["pytorch"], rules=(reads("tp", "zero")(check),))
    return PartialLayout.empty(target).decided(keys, case.model, case.cluster, case.job)


def test_a_rule_waits_only_for_a_key_that_its_verdict_needs():
    def check(case):
        return "No." if case.layout.tp > 2 or case.layout.zero else None

    assert decide(check, tp=4) is None
    assert list(decide(check, tp=2).waiting) == ["zero"]
    assert decide(check, tp=2, zero=0).waiting == {}


@pytest.mark.parametrize(
    "check", [lambda case: case.layout.zerro, lambda case: case.layout.pp, lambda case: case.job.zero]
)
def test_a_typo_or_an_undeclared_key_is_an_error(check):
    with pytest.raises(AttributeError):
        decide(check, tp=1)
