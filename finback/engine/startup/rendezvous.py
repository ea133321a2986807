"""Where ranks meet: a replica's to form their process groups, and a node's to share a download."""

import fcntl
import logging
from pathlib import Path

import torch
import torch.distributed as dist

from finback.config import StartupError, model_folder
from finback.distributed.groups import ALONE, TIMEOUT, Groups, error_line, nccl_warning
from finback.engine.cluster.launcher import Placement
from finback.engine.cluster.roll_call import Stage, connection_advice, leave_mark

log = logging.getLogger(__name__)


def join_ranks(place: Placement, process: int, device: torch.device) -> Groups:
    """Connect first, so that a broken network shows before hours of downloading."""
    groups = _connect(place, process, device) if place.options.tp_size > 1 else ALONE
    _download_once(place)
    return groups


def _connect(place: Placement, process: int, device: torch.device) -> Groups:
    options = place.options
    replica, rank = divmod(process, options.tp_size)
    if process == 0 and device.type == "cuda" and (warning := nccl_warning()):
        log.warning(warning)
    leave_mark(Path(place.folder), process, Stage.ARRIVED)
    try:
        groups = Groups.connect(options.parallel, rank, device, _open_store(place, replica, rank))
        groups.check_all_reduce(device)
    except RuntimeError as error:
        cause = error_line(error)
        raise StartupError(
            f"rank {process} cannot reach the others ({cause}): {connection_advice(options)}"
        ) from error
    leave_mark(Path(place.folder), process, Stage.CONNECTED)
    return groups


def _open_store(place: Placement, replica: int, rank: int) -> dist.Store:
    size = place.options.tp_size
    if place.store:
        listener = None if rank else place.store_socket
        return dist.TCPStore(*place.store, size, rank == 0, TIMEOUT, master_listen_fd=listener)
    store = dist.FileStore(f"{place.folder}/group{replica}", size)  # no other machine can reach it
    store.set_timeout(TIMEOUT)  # its own five minutes would cut --dist-timeout short
    return store


def _download_once(place: Placement) -> None:
    """The first rank to come fetches the weights into the model's folder, while the others wait."""
    if not place.download:
        return
    done = Path(place.folder, "downloaded")
    with Path(place.folder, "download.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            name, commit = place.download
            model_folder(name, commit, place.options.download_dir, weights=True)
            done.touch()
