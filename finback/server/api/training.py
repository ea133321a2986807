"""SGLang's routes for trainers, translated onto `WeightUpdates`."""

import asyncio
from abc import ABC, abstractmethod
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from finback.engine.messages import TENSOR_DTYPES, Announced, JoinTrainer
from finback.server.errors import ApiError
from finback.server.schemas import Json, Label, Many, Schema
from finback.server.service import Service

DEFAULT_GROUP = "weight_update_group"


def _known_dtype(name: str) -> str:
    name = name.removeprefix("torch.")
    if name not in TENSOR_DTYPES:
        raise ValueError(f"give one of {', '.join(TENSOR_DTYPES)}")
    return name


Name = Annotated[Label, Field(min_length=1)]
Dtype = Annotated[str, AfterValidator(_known_dtype)]
Size = Annotated[int, Field(ge=1, lt=2**31)]


def check_enabled(service: Service) -> None:
    """A server that is stopping still takes these calls, as a pause may hold its last requests."""
    if not service.options.enable_weight_updates:
        raise ApiError("this call needs a server that was started with --enable-weight-updates")
    if not service.engine.ready:
        service.check_serving()


class TrainerCall(Schema, ABC):
    """A route's body, and what it does."""

    route: ClassVar[str]

    async def answer(self, service: Service) -> Json:
        """A caller who gives up must not leave an update half done."""
        return await asyncio.shield(self._run(service))

    @abstractmethod
    async def _run(self, service: Service) -> Json: ...


class PauseGeneration(TrainerCall):
    route = "/pause_generation"

    mode: Literal["abort", "retract", "in_place"] = "abort"

    async def _run(self, service: Service) -> Json:
        mode = "retract" if self.mode == "abort" else self.mode
        await service.updates.pause(mode, abort=self.mode == "abort")
        return {"status": "ok", "message": "Generation is paused."}


class ContinueGeneration(TrainerCall):
    route = "/continue_generation"

    async def _run(self, service: Service) -> Json:
        await service.updates.resume()
        return {"status": "ok", "message": "Generation goes on."}


class UpdateFromDisk(TrainerCall):
    route = "/update_weights_from_disk"

    model_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_format: Literal["auto", "safetensors"] = "auto"
    weight_version: Name | None = None
    abort_all_requests: bool = False
    keep_pause: bool = False

    async def _run(self, service: Service) -> Json:
        await service.updates.from_disk(
            self.model_path, self.weight_version, self.abort_all_requests, self.keep_pause
        )
        return {
            "success": True,
            "message": "The weights are updated.",
            "num_paused_requests": len(service.engine.open),
        }


class InitGroup(TrainerCall):
    route = "/init_weights_update_group"

    master_address: Name
    master_port: int = Field(ge=1, le=65535)
    rank_offset: Size  # the trainer is rank 0
    world_size: Size
    group_name: Name = DEFAULT_GROUP
    backend: Literal["nccl", "gloo"] = "nccl"

    async def _run(self, service: Service) -> Json:
        command = JoinTrainer(
            group=self.group_name,
            host=self.master_address.strip("[]"),
            port=self.master_port,
            first_rank=self.rank_offset,
            size=self.world_size,
            backend=self.backend,
        )
        await service.updates.join(command)
        return {"success": True, "message": "Every rank has joined the group."}


class UpdateFromDistributed(TrainerCall):
    route = "/update_weights_from_distributed"

    names: Many[Name]
    dtypes: Many[Dtype]
    shapes: Many[Many[Size]]
    group_name: Name = DEFAULT_GROUP
    load_format: Literal["auto"] = "auto"  # a broadcast for each tensor
    weight_version: Name | None = None
    abort_all_requests: bool = False

    async def _run(self, service: Service) -> Json:
        if not len(self.names) == len(self.dtypes) == len(self.shapes):
            raise ApiError("names, dtypes and shapes must have the same length", "names")
        tensors = list(map(Announced, self.names, self.dtypes, map(tuple, self.shapes)))
        await service.updates.from_trainer(
            self.group_name, tensors, self.weight_version, self.abort_all_requests
        )
        return {"success": True, "message": "The tensors have arrived."}


class DestroyGroup(TrainerCall):
    route = "/destroy_weights_update_group"

    group_name: Name = DEFAULT_GROUP

    async def _run(self, service: Service) -> Json:
        await service.updates.leave(self.group_name)
        return {"success": True, "message": "Every rank has left the group."}


TRAINER_CALLS = (
    PauseGeneration,
    ContinueGeneration,
    UpdateFromDisk,
    InitGroup,
    UpdateFromDistributed,
    DestroyGroup,
)
