"""A trainer's end of a weight update. Its group is torch's own, made as slime makes it."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from uuid import uuid4

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _new_process_group_helper, _world

from tests.checkpoints import read_tensors, write_copy

TIMEOUT = timedelta(seconds=60)


def trained(source, folder):
    """A checkpoint in which every tensor is another."""
    torch.manual_seed(1)
    tensors = read_tensors(source)
    for tensor in tensors.values():
        tensor += 0.3 * tensor.std() * torch.randn_like(tensor)
    return write_copy(source, folder, tensors)


class Trainer:
    """`call(route, **body)` reaches the server. It waits for the trainer, so it gets a thread."""

    def __init__(self, call, num_ranks, backend="gloo"):
        self.name = uuid4().hex
        self._call = call
        self._thread = ThreadPoolExecutor(1)
        size = 1 + num_ranks
        self._store = dist.TCPStore("127.0.0.1", 0, size, True, TIMEOUT, wait_for_workers=False)
        joined = self._thread.submit(
            call, "/init_weights_update_group", master_address="127.0.0.1",
            master_port=self._store.port, rank_offset=1, world_size=size, group_name=self.name,
            backend=backend,
        )  # fmt: skip
        store = dist.PrefixStore(self.name, self._store)
        self._group, _ = _new_process_group_helper(
            size, 0, [], backend, store, self.name, timeout=TIMEOUT
        )
        _world.pg_group_ranks[self._group] = {rank: rank for rank in range(size)}
        joined.result()

    def announce(self, tensors, **fields):
        return self._thread.submit(
            self._call, "/update_weights_from_distributed", names=list(tensors),
            dtypes=[str(each.dtype).removeprefix("torch.") for each in tensors.values()],
            shapes=[each.shape for each in tensors.values()], group_name=self.name,
            flush_cache=False, **fields,
        )  # fmt: skip

    def broadcast(self, tensors):
        buffers = [each.view(torch.uint8) if each.itemsize == 1 else each for each in tensors]
        for work in [dist.broadcast(each, 0, self._group, async_op=True) for each in buffers]:
            work.wait()

    def send(self, tensors, **fields):
        reply = self.announce(tensors, **fields)
        self.broadcast(tensors.values())
        return reply.result()

    def die(self):
        """Its sockets close, as they would with its process."""
        dist.destroy_process_group(self._group)
        del self._group, self._store

    def leave(self):
        self._call("/destroy_weights_update_group", group_name=self.name)
        self.die()


def in_parts(tensors, count):
    """Neighbours, such as a weight and its scales, go to different parts."""
    return [{name: tensors[name] for name in sorted(tensors)[i::count]} for i in range(count)]
