"""Reads the tables of nccl-tests and rccl-tests, whatever launcher prefixes and log lines surround them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from planner.errors import PlannerError

_TYPE_BYTES = {
    "int8": 1, "uint8": 1, "f8e4m3": 1, "f8e5m2": 1, "fp8_e4m3": 1, "fp8_e5m2": 1, "half": 2, "bfloat16": 2,
    "int32": 4, "uint32": 4, "float": 4, "int64": 8, "uint64": 8, "double": 8,
}  # fmt: skip
_OPS = {
    "allreduce": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all", "broadcast": "broadcast", "sendrecv": "send_recv",
}  # fmt: skip
_FABRICS = (
    ("efa", r"provider is efa"), ("slingshot", r"provider is cxi"),
    ("gpudirect-tcp", r"using network (fastrak|\S*tcpx)"), ("tcp", r"using network socket"),
    ("infiniband", r"net/ib : using.*/ib\b"), ("roce", r"net/ib : using.*/roce"),
)  # fmt: skip

_ROW = re.compile(rf"(?<![\w.])(\d{{1,18}})\s+(\d{{1,18}})\s+({'|'.join(_TYPE_BYTES)})\b(.*)")
_RANK = re.compile(r"rank\s+(\d{1,9})\s.*?\bon\s+(\S+)\s+device\s+\d+\s+\[[^]]*\]\s*(.*)", re.IGNORECASE)
_PROGRAM = re.compile(r"\b([a-z_]+)_perf\b")
_HEADER = re.compile(r"\bsize\s+count\s+type\b(.*)")


@dataclass(frozen=True)
class Table:
    """One test. Times are the out-of-place column."""

    where: str
    op: str  # empty for one that is not modelled, such as reduce
    op_is_guess: bool
    ranks: int
    nodes: int | None  # None if the log does not list its ranks
    product: str  # as the driver names the device, or empty
    fabric: str  # from NCCL's own log lines, or empty
    version: tuple[int, ...]
    sizes_bytes: tuple[int, ...]
    times_us: tuple[float, ...]
    peak_bus_gb_s: float
    rccl: bool  # and so of AMD devices


class _Row(NamedTuple):
    size_bytes: int
    parts: float  # the size over the bytes of `count` elements: the ranks, in a gather or a scatter
    reduces: bool
    rooted: bool
    time_us: float
    algorithm_gb_s: float
    bus_gb_s: float
    no_in_place: bool  # checked out of place only, as all-to-all and send/recv are


@dataclass
class _Draft:
    program: str = ""
    hosts: dict[int, str] = field(default_factory=dict)
    product: str = ""
    first_line: int = 0
    rows: list[_Row] = field(default_factory=list)


def _row(match: re.Match[str], has_root: bool | None) -> _Row:
    """Raises ValueError with the cause. With no header to say so, a root is the column before two sets of four."""
    size, count, words = int(match[1]), int(match[2]), match[4].split()
    redop = words.pop(0) if words and words[0].isalpha() else "none"
    has_root = len(words) % 4 == 1 if has_root is None else has_root
    root = words.pop(0) if words and (words[0] == "-1" or (has_root and words[0].isdecimal())) else "-1"
    try:
        time_us, algorithm, bus = map(float, words[:3])
    except ValueError:
        raise ValueError("its time, algbw and busbw are not three numbers") from None
    if not (0 < time_us < math.inf and 0 <= bus < math.inf) and size:
        raise ValueError("its time or bandwidth is not a positive number")
    if size and time_us > 1 and not abs(size / time_us / 1e3 - algorithm) <= 0.011 + 0.05 * algorithm:
        raise ValueError(f"{size} bytes in {time_us:g} us is not its algbw of {algorithm:g} GB/s")
    parts = size / (count * _TYPE_BYTES[match[3]]) if count else 1
    no_in_place = len(words) > 7 and words[3] != "n/a" and words[7] == "n/a"
    return _Row(size, parts, redop != "none", root != "-1", time_us, algorithm, bus, no_in_place)


def read_tables(text: str, name: str) -> list[Table]:
    """Every table in the file `name`; none if it is not such a log."""
    drafts = [_Draft()]
    has_root: bool | None = None
    lines = text.replace("|", " ").rstrip().split("\n")
    for number, written in enumerate(lines, 1):
        line, draft = written[:1000].lower(), drafts[-1]
        if "nccl info" in line or "nccl warn" in line or "test concluded" in line:
            continue
        if match := _ROW.search(line):
            try:
                draft.rows.append(_row(match, has_root))
            except ValueError as cause:
                if number == len(lines) and draft.rows:  # the paste stops in the middle of a row
                    break
                message = f"{name}, line {number}: this is not a whole nccl-tests row: {cause}."
                raise PlannerError("malformed_file", message, "Mend or remove that line.") from None
            draft.first_line = draft.first_line or number
            continue
        program, header, rank = _PROGRAM.search(line), _HEADER.search(line), _RANK.search(written[:1000])
        if draft.rows and (program or header or rank or "nthread" in line):
            drafts.append(draft := _Draft())
        if program:
            draft.program = program[1]
        if header:
            has_root = "root" in header[1]
        if rank:
            draft.hosts[int(rank[1])], draft.product = rank[2], rank[3].strip()
    fabric = next((kind for kind, sign in _FABRICS if re.search(sign, text, re.IGNORECASE)), "")
    found = re.search(r"nccl version (\d+)\.(\d+)|nccl-library=(\d)(\d\d)\d\d", text, re.IGNORECASE)
    version = tuple(int(part) for part in found.groups() if part) if found else ()
    rccl = bool(re.search(r"\brccl", text, re.IGNORECASE))
    return [_table(draft, name, fabric, version, rccl) for draft in drafts if any(row.size_bytes for row in draft.rows)]


def _table(draft: _Draft, name: str, fabric: str, version: tuple[int, ...], rccl: bool) -> Table:
    rows, where = [row for row in draft.rows if row.size_bytes], f"{name}, line {draft.first_line}"
    op, guessed = _operation(draft.program, name, max(rows))
    listed = max(draft.hosts, default=-1) + 1
    ranks = _ranks_implied(op, rows, listed)
    if not ranks and op:
        message = f"{where}: the table does not say how many ranks ran."
        raise PlannerError("malformed_file", message, "Paste the log from its 'Using devices' lines on.")
    whole = len(draft.hosts) == ranks
    return Table(
        where, op, guessed, ranks, len(set(draft.hosts.values())) if whole else None, draft.product, fabric, version,
        tuple(row.size_bytes for row in rows), tuple(row.time_us for row in rows), max(row.bus_gb_s for row in rows),
        rccl,
    )  # fmt: skip


def _operation(program: str, name: str, largest: _Row) -> tuple[str, bool]:
    """Older logs never name it, so the columns have to."""
    if program:
        return _OPS.get(program.replace("_", ""), ""), False
    if largest.rooted:
        return "" if largest.reduces or largest.parts > 1.5 else "broadcast", False
    if largest.parts < 1.5:
        return "send_recv" if largest.no_in_place or not largest.reduces else "all_reduce", False
    if largest.reduces:
        return "reduce_scatter", False
    letters = re.sub("[^a-z]", "", name.lower())
    if largest.no_in_place or "alltoall" in letters:
        return "all_to_all", False
    return "all_gather", "allgather" not in letters


def _ranks_implied(op: str, rows: list[_Row], listed: int) -> int:
    """From the element count, or from busbw over algbw, 2(n - 1)/n. A pasted list of ranks may have been cut."""
    if op in ("all_gather", "reduce_scatter", "all_to_all"):
        return max(listed, round(max(rows).parts))
    algorithm = sum(row.algorithm_gb_s for row in rows)
    if op != "all_reduce" or algorithm < 1:
        return listed
    ratio, rounding = sum(row.bus_gb_s for row in rows) / algorithm, 0.01 * len(rows) / algorithm
    if listed and abs(ratio - 2 * (listed - 1) / listed) <= 0.01 + rounding:
        return listed
    return round(2 / (2 - ratio)) if 2 - ratio > 2 * rounding else 0
