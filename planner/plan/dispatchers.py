"""The ways in which tokens reach their experts' ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

DispatcherName = Literal["all-to-all", "deepep", "hybridep", "all-gather"]


@dataclass(frozen=True, eq=False)
class Dispatcher:
    name: DispatcherName
    # Its own kernels send a token once to each place that holds any of its experts, and sort the rows only once.
    has_kernels: bool = False
    broadcasts: bool = False  # every rank gets every token, and picks its experts' rows itself
    buffer_gib: float = 0  # the order of its NVLink and RDMA buffers at the default configuration


_ALL = (
    Dispatcher("all-to-all"),
    Dispatcher("deepep", has_kernels=True, buffer_gib=1),
    Dispatcher("hybridep", has_kernels=True, buffer_gib=1),
    Dispatcher("all-gather", broadcasts=True),
)
DISPATCHERS: dict[str, Dispatcher] = {dispatcher.name: dispatcher for dispatcher in _ALL}
