"""A DDP hook that reduce-scatters within each node, all-reduces each shard across the nodes, and gathers again.

It needs only PyTorch, and exports carry a copy of it.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel


def register(model: DistributedDataParallel, ranks_per_node: int) -> None:
    """Every rank of the job must call it. A node's ranks are consecutive, as torchrun numbers them."""
    ranks = dist.get_world_size()
    device = next(model.parameters()).device
    nodes = (ranks // ranks_per_node, ranks_per_node)
    across, inside = init_device_mesh(device.type, nodes).get_all_groups()
    streams = torch.get_device_module(device)
    stream = streams.Stream()  # on it the three calls wait for each other, and the backward pass for none of them

    def average(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:  # type: ignore[name-defined]
        gradients = bucket.buffer().div_(ranks)
        left_over = len(gradients) % ranks_per_node
        even, rest = gradients.split([len(gradients) - left_over, left_over])
        averaged: torch.futures.Future[Tensor] = torch.futures.Future(devices=[] if device.type == "cpu" else [device])
        stream.wait_stream(streams.current_stream())
        with streams.stream(stream):
            if len(even):
                shard = even.chunk(ranks_per_node)[inside.rank()]
                dist.reduce_scatter_tensor(shard, even, group=inside)
                dist.all_reduce(shard, group=across)
                dist.all_gather_into_tensor(even, shard, group=inside)
            if left_over:
                dist.all_reduce(rest)
            averaged.set_result(gradients)
        return averaged

    model.register_comm_hook(None, average)
