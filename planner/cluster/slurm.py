"""Reads Slurm's topology.conf, of the tree or the block plugin."""

from __future__ import annotations

import re

from planner.cluster.hostlist import compress, expand
from planner.cluster.spec import Switch
from planner.cluster.topology import islands
from planner.errors import PlannerError

_START = re.compile(r"\b(switch|block)name\s*=", re.IGNORECASE)
_PAIR = re.compile(r"(\w+)\s*=\s*(.*?)\s*(?=\s\w+\s*=|$)")
_ROOT = "assumed-root"


def read_switches(text: str, name: str, notes: list[str]) -> list[Switch]:
    """The switches and blocks of the file `name`. A host that is listed twice stays where it came first."""
    switches: list[Switch] = []
    owners: dict[tuple[str, bool], str] = {}
    held = ""
    for number, written in enumerate(text.split("\n"), 1):
        line, held = held + written.partition("#")[0].strip(), ""
        if line.endswith("\\"):
            held = line[:-1]
        elif start := _START.search(line):
            where, block = f"{name}, line {number}", start[1].lower() == "block"
            pairs = {key.lower(): value.strip("\"'") for key, value in _PAIR.findall(line[start.start() :])}
            label = pairs.get("blockname" if block else "switchname", "")
            hosts, below = (_names(pairs.get(key, ""), where) for key in ("nodes", "switches"))
            if not label or (bool(hosts) == bool(below) and not (block and not hosts)):
                message = f"{where}: a switch needs a name, and either Nodes= or Switches=."
                raise PlannerError("malformed_file", message, "Mend that line.")
            if twice := [host for host in hosts if owners.setdefault((host, block), label) != label]:
                first = owners[twice[0], block]
                notes.append(f"{where}: {compress(twice)} is under both {first} and {label}; kept under {first}.")
                hosts = [host for host in hosts if owners[host, block] == label]
                if not hosts:  # one more rail's leaf: it stays, above the first, for the switches that list it
                    below = list(dict.fromkeys(owners[host, block] for host in twice))
            if hosts or (below and not block):
                switches.append(Switch(name=label, hosts=compress(hosts), switches=compress(below), nvlink=block))
    return switches


def _names(text: str, where: str) -> list[str]:
    try:
        return list(dict.fromkeys(expand(text)))
    except PlannerError as error:
        raise PlannerError(error.code, f"{where}: {error.message}", error.remedy) from None


def with_root(switches: list[Switch], notes: list[str]) -> list[Switch]:
    """Sites often list only their leaves. A job cannot span those under Slurm, so the guess is worth a warning."""
    tree = [switch for switch in switches if not switch.nvlink]
    if len(apart := set(islands(tree, tree).values())) < 2:
        return switches
    below = {child for switch in tree for child in expand(switch.switches)}
    tops = compress(switch.name for switch in tree if switch.name not in below)
    notes.append(
        f"No switch joins {tops:.200}, so these {len(apart)} parts are disconnected as written. Added '{_ROOT}' above "
        "them; if they really are apart, keep only one part."
    )
    return [*switches, Switch(name=_ROOT, switches=tops)]
