"""Reads the matrix that `nvidia-smi topo -m` prints. It gives kinds of link, but no speed and no device."""

from __future__ import annotations

import re
from dataclasses import dataclass

from planner.errors import PlannerError

_GPU = re.compile(r"GPU\d+")
_LINK = re.compile(r"X|NV\d{1,3}|PIX|PXB|PHB|NODE|SYS|SOC|C2C")
_COLOUR = re.compile(r"(?:\x1b|\^\[)?\[\d{1,2}(?:;\d{1,3})*m")
_SAME_SWITCH = ("PIX", "PXB")
_MOST_LINKS = 18  # of any GPU, so a mesh whose labels add up to more goes through a switch


@dataclass(frozen=True)
class Node:
    devices: int
    intra_node: str
    nvlinks: int  # of one device
    bridged: int  # devices that a bridge joins in a PCIe node, or 0
    per_pcie_switch: int
    nics_listed: int
    nics: int | None  # that are likely to carry training traffic; None if the matrix cannot tell

    def cluster_keys(self) -> dict[str, str | int | None]:
        return {
            "devices_per_node": self.devices,
            "intra_node": self.intra_node,
            "nvlink_domain": self.bridged or None,
            "devices_per_pcie_switch": self.per_pcie_switch,
            "nics_per_node": self.nics,
        }


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text)


def read_node(text: str, name: str) -> Node | None:
    """The first matrix in the file `name`; None if it has none."""
    rows: list[list[str]] = []
    header: list[str] = []
    header_line = 0
    for number, line in enumerate(without_colours(text).split("\n"), 1):
        words = line.upper().replace("|", " ").split()
        start = next((index for index, word in enumerate(words) if _GPU.fullmatch(word)), None)
        if start is None or not (words := words[start:])[1:]:
            continue
        if not _LINK.fullmatch(words[1]):
            if words[0] == "GPU0" and (words[1] in ("GPU1", "CPU") or "AFFINITY" in words):
                if rows:
                    break
                header, header_line = words[: words.index("CPU")] if "CPU" in words else words, number
            continue
        if words[0] == "GPU0" and rows:
            break
        rows.append(_links(words, header, len(rows), f"{name}, line {number}"))
    devices = sum(map(bool, map(_GPU.fullmatch, header)))
    if len(rows) < devices:
        message = f"{name}, line {header_line}: the header names {devices} GPUs, but {len(rows)} rows follow."
        raise PlannerError("malformed_file", message, "Paste every GPU's row of `nvidia-smi topo -m`.")
    return _node(rows) if rows else None


def _links(words: list[str], header: list[str], index: int, where: str) -> list[str]:
    links = words[1 : len(header) + 1]
    cause = ""
    if not header:
        cause = "has no header line above it"
    elif odd := [word for word in links if not _LINK.fullmatch(word)]:
        cause = f"has '{odd[0]:.20}' where a link should be"
    elif len(links) < len(header):
        cause = f"has {len(links)} links for {len(header)} columns"
    elif links[index : index + 1] != ["X"] or header[index] != words[0]:
        cause = "is out of order, or does not have X on the diagonal"
    if cause:
        message = f"{where}: the row of {words[0]} {cause}."
        raise PlannerError("malformed_file", message, "Paste the output of `nvidia-smi topo -m` again, unwrapped.")
    return links


def _node(rows: list[list[str]]) -> Node:
    devices = len(rows)
    peers = [int(link[2:]) for link in rows[0][:devices] if link.startswith("NV")]
    reached, nvlinks = {0}, sum(peers)
    for _ in range(devices):
        reached |= {peer for gpu in reached for peer in range(devices) if rows[gpu][peer].startswith("NV")}
    if len(reached) < devices or devices == 1:
        intra = "pcie"
    elif len(peers) == devices - 1 and (nvlinks > _MOST_LINKS or devices > 4):
        intra, nvlinks = "nvswitch", peers[0]
    else:
        intra = "nvlink"
    # Devices on one PCIe switch see the same NICs as near. Each drives at most one of them.
    near = [frozenset(i for i, link in enumerate(row[devices:]) if link in _SAME_SWITCH) for row in rows]
    nics = sum(min(len(each), near.count(each)) for each in set(near))
    listed = len(rows[0]) - devices
    on_switch = 1 + sum(link in _SAME_SWITCH for link in rows[0][:devices])
    return Node(
        devices,
        intra,
        nvlinks,
        bridged=len(reached) if 1 < len(reached) < devices and devices % len(reached) == 0 else 0,
        per_pcie_switch=max([on_switch, *(near.count(each) for each in near if each)]),
        nics_listed=listed,
        nics=nics or (1 if listed == 1 else None),
    )
