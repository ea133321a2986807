"""`finback.Engine`: the routes' adapters, called from Python with no HTTP between."""

import argparse
import asyncio
import json
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, Self, TypeVar

import msgspec
from pydantic import ValidationError
from tqdm.auto import tqdm

from finback.config import StartupError
from finback.engine.client import EngineClient
from finback.engine.cluster.launcher import Ranks
from finback.server.api import training
from finback.server.api.base import Adapt, ApiAdapter
from finback.server.api.chat import Chat
from finback.server.api.encoding import plain
from finback.server.api.sglang import Generate
from finback.server.errors import ApiError
from finback.server.flags import parse_options, server_parser
from finback.server.flags.aliases import ALIASES
from finback.server.generation import Caller, Generation
from finback.server.jobs import is_batch
from finback.server.schemas import Json
from finback.server.service import Service

T = TypeVar("T")

# In a batch, each of these may be a list with a value for each prompt.
ROW_FIELDS = (
    "sampling_params", "rid", "return_logprob", "logprob_start_len", "top_logprobs_num",
    "cache_salt", "extra_key", "priority",
)  # fmt: skip


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _as_arguments(flags: Json) -> Iterator[str]:
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            yield flag
        elif value is False and (opposite := f"--no-{flag[2:]}") in ALIASES:
            yield opposite
        elif isinstance(value, list | tuple):
            yield from (f"{flag}={each}" for each in value)
        elif value is not None and value is not False:
            yield f"{flag}={json.dumps(value) if isinstance(value, dict) else value}"


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise (ValueError if error.status < 500 else RuntimeError)(str(error)) from None
    except StartupError as error:
        raise RuntimeError(str(error)) from None


class Engine:
    """A model in processes of its own. Keywords are the server's flags, such as `tp_size=2`.

    `generate` answers as /generate does, and `chat` as /v1/chat/completions. Given a list of
    prompts or conversations, they return a list. With `stream=True` they return an iterator of
    one prompt's chunks. A trainer's calls answer as the routes of the same names do.
    A mistake raises ValueError, and a failed engine RuntimeError.
    """

    def __init__(self, model_path: Any, **flags: Any) -> None:
        arguments = _as_arguments({"model_path": model_path, **flags})
        options = parse_options(list(arguments), server_parser(kind=_RaisingParser))
        if flags.get("max_queued_requests") is None:  # a program's own batch may be of any size
            options = replace(options, max_queued_requests=None)
        if options.node_rank:
            raise ValueError("an Engine is node 0: start the other nodes with `finback serve`")
        with _plain_errors():
            config = options.model_config()
            self._ranks = Ranks(options)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

        async def start() -> Service:
            client = EngineClient(self._ranks)
            ready = asyncio.Event()
            service = Service(options, config, client)
            self._results = asyncio.create_task(client.run(ready.set, lambda _: None))
            self._results.add_done_callback(lambda _: ready.set())
            await ready.wait()
            if client.failure:
                raise StartupError(client.failure)
            return service

        try:
            self._service = self._wait(start())
        except BaseException:
            self.shutdown()
            raise

    def generate(
        self, prompt: Any = None, sampling_params: Any = None, input_ids: Any = None, **fields: Any
    ) -> Any:
        """A prompt is a text or token ids. A list of them may have a list of parameters."""
        return self._blocking(*_generate_calls(prompt, sampling_params, input_ids, fields))

    def chat(self, messages: list[Any], **fields: Any) -> Any:
        return self._blocking(*_chat_calls(messages, fields))

    async def async_generate(
        self, prompt: Any = None, sampling_params: Any = None, input_ids: Any = None, **fields: Any
    ) -> Any:
        return await self._awaiting(*_generate_calls(prompt, sampling_params, input_ids, fields))

    async def async_chat(self, messages: list[Any], **fields: Any) -> Any:
        return await self._awaiting(*_chat_calls(messages, fields))

    def pause_generation(self, mode: str = "abort") -> Json:
        return self._train(training.PauseGeneration, mode=mode)

    def continue_generation(self) -> Json:
        return self._train(training.ContinueGeneration)

    def update_weights_from_disk(self, model_path: Any, **fields: Any) -> Json:
        return self._train(training.UpdateFromDisk, model_path=str(model_path), **fields)

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = training.DEFAULT_GROUP,
        backend: str = "nccl",
    ) -> Json:
        return self._train(
            training.InitGroup,
            master_address=master_address,
            master_port=master_port,
            rank_offset=rank_offset,
            world_size=world_size,
            group_name=group_name,
            backend=backend,
        )

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        group_name: str = training.DEFAULT_GROUP,
        **fields: Any,
    ) -> Json:
        """A dtype is torch's, or its name."""
        return self._train(
            training.UpdateFromDistributed,
            names=list(names),
            dtypes=list(map(str, dtypes)),
            shapes=list(map(list, shapes)),
            group_name=group_name,
            **fields,
        )

    def destroy_weights_update_group(self, group_name: str = training.DEFAULT_GROUP) -> Json:
        return self._train(training.DestroyGroup, group_name=group_name)

    def get_weight_version(self) -> str:
        return self._service.updates.version

    def shutdown(self) -> None:
        """End the engine's processes. Calls that are still open fail."""

        async def stop() -> None:
            if results := getattr(self, "_results", None):
                results.cancel()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            await asyncio.gather(*others, return_exceptions=True)

        if not self._loop.is_closed():
            self._wait(stop())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._ranks.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop.is_closed():
            work.close()
            raise RuntimeError("the engine has been shut down")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = self._submit(work)
        try:
            with _plain_errors():
                return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this ends the generation

    async def _await(self, work: Coroutine[Any, Any, T]) -> T:
        with _plain_errors():
            return await asyncio.wrap_future(self._submit(work))

    def _train(self, kind: type[training.TrainerCall], **body: Any) -> Json:
        async def answer() -> Json:
            training.check_enabled(self._service)
            return await _parse(body, kind.model_validate).answer(self._service)

        return self._wait(answer())

    @contextmanager
    def _stream(self, adapt: Adapt, body: Json) -> Iterator[AsyncGenerator[Json, None]]:
        """A reader that stops early ends the generation."""
        source = self._chunks(adapt, body)
        try:
            yield source
        finally:
            with suppress(RuntimeError):
                self._submit(source.aclose())

    def _blocking(self, adapt: Adapt, bodies: Json | list[Json]) -> Any:
        def chunks(body: Json) -> Iterator[Json]:
            with self._stream(adapt, body) as source:
                while chunk := self._wait(_following(source)):
                    yield chunk

        if isinstance(bodies, dict) and bodies.get("stream"):
            return chunks(bodies)
        return self._wait(self._replies(adapt, bodies))

    async def _awaiting(self, adapt: Adapt, bodies: Json | list[Json]) -> Any:
        async def chunks(body: Json) -> AsyncGenerator[Json, None]:
            with self._stream(adapt, body) as source:
                while chunk := await self._await(_following(source)):
                    yield chunk

        if isinstance(bodies, dict) and bodies.get("stream"):
            return chunks(bodies)
        return await self._await(self._replies(adapt, bodies))

    def _adapter(self, adapt: Adapt, body: Json) -> ApiAdapter:
        return _parse(body, partial(adapt, self._service, Caller().key))

    async def _start(self, adapter: ApiAdapter) -> Generation:
        return await self._service.start(adapter.jobs, adapter.streamed, Caller())

    async def _chunks(self, adapt: Adapt, body: Json) -> AsyncGenerator[Json, None]:
        adapter = self._adapter(adapt, body)
        with closing(await self._start(adapter)) as generation:
            async for delta in generation.deltas():
                for chunk in adapter.chunks(generation, delta):
                    yield plain(chunk)
            for chunk in adapter.last_chunks(generation):
                yield plain(chunk)

    async def _reply(self, adapter: ApiAdapter) -> Any:
        with closing(await self._start(adapter)) as generation:
            await generation.finished()
            return plain(adapter.reply(generation))

    async def _replies(self, adapt: Adapt, bodies: Json | list[Json]) -> Any:
        if isinstance(bodies, dict):
            return await self._reply(self._adapter(adapt, bodies))
        adapters = []
        for row, body in enumerate(bodies):
            with _naming(row):
                adapters.append(self._adapter(adapt, body))
        if any(adapter.streamed for adapter in adapters):
            raise ValueError("stream takes one prompt")

        async def reply(row: int, adapter: ApiAdapter) -> Any:
            with _naming(row):
                found = await self._reply(adapter)
            bar.update()
            return found

        with tqdm(total=len(bodies), unit="prompt", disable=len(bodies) < 2) as bar:
            try:
                # When one row fails, the group ends the others.
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(reply(*each)) for each in enumerate(adapters)]
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return [task.result() for task in tasks]


@contextmanager
def _naming(row: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise ApiError(f"row {row}: {error}", status=error.status) from None


def _parse(body: Json, read: Callable[[Any], T]) -> T:
    """Through JSON, so that Python's callers and HTTP's may send the same things."""
    try:
        encoded = msgspec.json.encode(body, enc_hook=_as_builtin)
    except TypeError as error:
        raise ApiError(str(error)) from None
    try:
        return read(msgspec.json.decode(encoded))
    except ValidationError as error:
        raise ApiError.from_validation(error) from None


def _as_builtin(value: Any) -> Any:
    """Token ids often come in NumPy's or torch's types."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be part of a request")
    return value.tolist()


async def _following(source: AsyncGenerator[Json, None]) -> Json | None:
    return await anext(source, None)


def _generate_calls(prompt: Any, params: Any, input_ids: Any, fields: Json) -> tuple[Adapt, Any]:
    if (prompt is None) == (input_ids is None):
        raise ValueError("give either prompt or input_ids")
    given = input_ids if prompt is None else prompt
    given = given.tolist() if hasattr(given, "tolist") else given
    fields = {"sampling_params": params, **fields}

    def body(one: Any, own: Json) -> Json:
        return {"text" if isinstance(one, str) else "input_ids": one, **fields, **own}

    if not is_batch(given) and given != []:
        return Generate, body(given, {})
    by_row = {name: fields[name] for name in ROW_FIELDS if isinstance(fields.get(name), list)}
    for name, values in by_row.items():
        if len(values) != len(given):
            raise ValueError(f"{name}: give one value, or one for each of {len(given)} prompts")
    return Generate, [
        body(one, {name: values[row] for name, values in by_row.items()})
        for row, one in enumerate(given)
    ]


def _chat_calls(messages: list[Any], fields: Json) -> tuple[Adapt, Any]:
    if messages and isinstance(messages[0], dict):
        return Chat, {"messages": messages, **fields}
    return Chat, [{"messages": each, **fields} for each in messages]
