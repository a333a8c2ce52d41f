"""Quantities as people write them: `400 Gb/s`, `80 GiB`, `10 ms`, `4:1`. A bare number has its key's unit."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*)", re.DOTALL)
_GROUPED = re.compile(r"(?<=\d)[,_](?=\d{3}(?!\d))")
_RATE = re.compile(r"([kmgt])(i?)(bits?|bytes?|be|b|)(/s|/sec|ps|)(\s+bidirectional)?", re.IGNORECASE)
_POWER = {"k": 1, "m": 2, "g": 3, "t": 4}


def _quantity(factor: Callable[[str], float | None], example: str) -> BeforeValidator:
    """Reads a number and a unit; `factor` converts that unit to the key's, and is None for a wrong one."""

    def read(value: Any) -> Any:
        if isinstance(value, str) and (match := _QUANTITY.fullmatch(_GROUPED.sub("", value.strip()))):
            scale = factor(match[2]) if match[2] else 1.0
            value = value if scale is None else float(match[1]) * scale
        if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) > 1e15:
            raise ValueError(f"write a finite number, or one with a unit such as '{example}'")
        return float(f"{value:.9g}")  # as a saved plan holds it

    return BeforeValidator(read)


def _rate(bits: bool, power: int) -> Callable[[str], float | None]:
    def factor(unit: str) -> float | None:
        if not (match := _RATE.fullmatch(unit)):
            return None
        prefix, binary, kind, per, both_ways = match.groups()
        # `Gb/s` and `GB/s` differ by letter case alone. Where the case says nothing, the key's own unit is meant.
        if kind.lower().startswith("byte") or (kind == "B" and per != "PS"):
            in_bits = False
        elif kind.lower().startswith(("bit", "be")) or (kind == "b" and (prefix.isupper() or per == "ps")):
            in_bits = True
        else:
            in_bits = bits
        scale = (1024.0 if binary else 1000.0) ** _POWER[prefix.lower()] / 1000.0**power
        return scale * 8.0 ** (bits - in_bits) / (2 if both_ways else 1)

    return factor


def _memory(unit: str) -> float | None:
    """Memory is sold in powers of two, so `GB` means GiB."""
    match = re.fullmatch(r"([kmgt])i?b?", unit.lower())
    return 1024.0 ** (_POWER[match[1]] - 3) if match else None


def _flops(unit: str) -> float | None:
    match = re.fullmatch(r"([gtp])flop(s|/s|s/s)?", unit.lower())
    return {"g": 1e-3, "t": 1.0, "p": 1e3}[match[1]] if match else None


def _ratio(unit: str) -> float | None:
    match = re.fullmatch(r"[:/]\s*(\d+\.?\d*)", unit)
    return 1 / float(match[1]) if match and float(match[1]) else {"x": 1.0}.get(unit.lower())


_MILLISECONDS = {"s": 1e3, "ms": 1.0, "us": 1e-3, "µs": 1e-3, "μs": 1e-3}
_TEXT_OR_NUMBER = WithJsonSchema({"type": ["number", "string"]})

Gbps = Annotated[float, _quantity(_rate(True, 3), "400 Gb/s"), _TEXT_OR_NUMBER]
GBPerS = Annotated[float, _quantity(_rate(False, 3), "450 GB/s"), _TEXT_OR_NUMBER]
TBPerS = Annotated[float, _quantity(_rate(False, 4), "3.35 TB/s"), _TEXT_OR_NUMBER]
GiB = Annotated[float, _quantity(_memory, "80 GiB"), _TEXT_OR_NUMBER]
Tflops = Annotated[float, _quantity(_flops, "989 TFLOP/s"), _TEXT_OR_NUMBER]
Milliseconds = Annotated[float, _quantity(lambda unit: _MILLISECONDS.get(unit.lower()), "10 ms"), _TEXT_OR_NUMBER]
Ratio = Annotated[float, _quantity(_ratio, "4:1"), _TEXT_OR_NUMBER]


def _whole(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write a whole number")
    return _GROUPED.sub("", value) if isinstance(value, str) else value


Count = Annotated[int, BeforeValidator(_whole)]
