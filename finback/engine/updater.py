"""A rank's part in a weight update: reading a checkpoint, or receiving a trainer's tensors."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import assert_never

import msgspec
import torch
import zmq

from finback.config import ModelConfig, Options, StartupError
from finback.config.hub import is_folder
from finback.distributed.groups import error_line
from finback.distributed.trainer import TrainerGroup
from finback.engine.messages import (
    TENSOR_DTYPES,
    CheckCheckpoint,
    CheckTensors,
    JoinTrainer,
    LeaveTrainer,
    LoadCheckpoint,
    RankReport,
    ReceiveTensors,
    UpdateCommand,
)
from finback.engine.runner.runner import Runner
from finback.weights.arrivals import Arrivals
from finback.weights.loader import check_source, load
from finback.weights.source import Source, open_checkpoint
from finback.weights.tying import table_names

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 1


def _unseen_settings(config: ModelConfig) -> dict[str, object]:
    """Those that change the answers, and need not show in any tensor's name or shape."""
    quantization = config.quantization
    return {
        "model_type": config.model_type,
        "attention, MLP or rope settings": config.layers,
        "rms_norm_eps": config.rms_norm_eps,
        # The tensors tell which modules are skipped.
        "quantization": quantization and replace(quantization, skipped=()),
    }


class Updater:
    """Runs each command on a thread of its own, and reports straight to the frontend.

    So the rank goes on with its messages, and with the lock-step of DP attention, while a trainer
    keeps it waiting. The frontend lets weights change only while every scheduler is paused.
    """

    def __init__(
        self, options: Options, runner: Runner, process: int, frontend: zmq.Socket
    ) -> None:
        """No other thread may use this `frontend` socket."""
        self._options = options
        self._config = options.model_config()
        self._device = runner.device
        self._tasks = runner.model.load_tasks
        self._process = process
        self._arrivals = Arrivals(self._tasks, self._config, options.ep_size > 1)
        self._groups: dict[str, TrainerGroup] = {}
        self._frontend = frontend
        self._sending = threading.Lock()

    def start(self, control_id: int, command: UpdateCommand) -> None:
        threading.Thread(target=self._report, args=(control_id, command), daemon=True).start()

    def _report(self, control_id: int, command: UpdateCommand) -> None:
        """The frontend judges whether an error has spoiled the weights."""
        report = RankReport(control_id, done=True)
        reported = time.monotonic()
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)  # each thread has its own
            for _ in self._run(command):
                if time.monotonic() > reported + PROGRESS_SECONDS:
                    reported = time.monotonic()
                    self._send(RankReport(control_id, done=False))
            if isinstance(command, ReceiveTensors):
                report.lacking = self._arrivals.lacking()
        except StartupError as error:
            report.error = str(error)
        except Exception as error:
            log.debug("Rank %d failed in a weight update", self._process, exc_info=True)
            report.error = f"{type(error).__name__} on rank {self._process}: {error_line(error)}"
        self._send(report)

    def _send(self, report: RankReport) -> None:
        with self._sending:
            self._frontend.send(msgspec.msgpack.encode(report))

    def _run(self, command: UpdateCommand) -> Iterator[None]:
        """Yields as it makes progress."""
        match command:
            case CheckCheckpoint():
                with ExitStack() as files:
                    self._open(command.folder, files)
            case LoadCheckpoint():
                with ExitStack() as files, self._device_at_rest():
                    yield from load(self._open(command.folder, files), self._tasks)
                self._arrivals.clear()
            case JoinTrainer():
                self._groups[command.group] = self._join(command)
            case LeaveTrainer():
                if group := self._groups.pop(command.group, None):
                    group.leave()
            case CheckTensors():
                for each in command.tensors:
                    self._arrivals.check(each.name, each.shape, TENSOR_DTYPES[each.dtype])
            case ReceiveTensors():
                with self._device_at_rest():
                    yield from self._receive(command)
            case _:
                assert_never(command)

    @contextmanager
    def _device_at_rest(self) -> Iterator[None]:
        """Only a group's first rank has waited for its last step, and only for the samples."""
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def _open(self, name: str, files: ExitStack) -> Source:
        """Refuse a checkpoint with which a new server would answer differently."""
        if not is_folder(name):
            raise StartupError(f"{name} is not a folder on node {self._options.node_rank}")
        folder = Path(name).expanduser()
        config = self._config
        if (folder / "config.json").exists():
            offered = _unseen_settings(replace(self._options, model_path=name).model_config())
            for what, served in _unseen_settings(config).items():
                if offered[what] != served:
                    raise StartupError(f"config.json differs from the served model's in its {what}")
        source = open_checkpoint(folder, files)
        check_source(source, self._tasks, config, expert_parallel=self._options.ep_size > 1)
        head = config.tensor_names.head
        is_tied = all(task.shard.name != head for task in self._tasks)
        if is_tied and head in table_names(config, source):
            raise StartupError(f"{head} differs from the embedding, to which the server ties it")
        return source

    def _join(self, command: JoinTrainer) -> TrainerGroup:
        if command.backend == "nccl" and self._device.type != "cuda":
            raise StartupError("the nccl backend needs GPUs: give gloo")
        return TrainerGroup(
            (command.host, command.port),
            command.group,
            rank=command.first_rank + self._process,
            size=command.size,
            device=self._device if command.backend == "nccl" else torch.device("cpu"),
            timeout=timedelta(seconds=self._options.dist_timeout),
        )

    def _receive(self, command: ReceiveTensors) -> Iterator[None]:
        if command.restart:
            self._arrivals.restart()
        layouts = ((each.shape, getattr(torch, each.dtype)) for each in command.tensors)
        tensors = self._groups[command.group].receive(layouts)
        for announced, tensor in zip(command.tensors, tensors, strict=True):
            if not command.discard:
                self._arrivals.add(announced.name, tensor)
            yield
        self._arrivals.offload()
