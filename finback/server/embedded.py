"""`finback.Engine`: the routes' translations, called from Python with no HTTP between."""

import argparse
import asyncio
import json
import threading
from collections.abc import AsyncGenerator, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from typing import Any, NoReturn, Self, TypeVar

import msgspec
from pydantic import ValidationError
from tqdm.auto import tqdm

from finback.config import StartupError
from finback.engine.client import EngineClient
from finback.engine.processes import Ranks
from finback.server.api.chat import Chat
from finback.server.api.sglang import Generate
from finback.server.errors import ApiError
from finback.server.flags import parse_options, server_parser
from finback.server.http.exchange import Translate, Translation
from finback.server.schemas import Json
from finback.server.service import Service, is_batch

T = TypeVar("T")


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _as_arguments(flags: Json) -> Iterator[str]:
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            yield flag
        elif value is not None and value is not False:
            yield f"{flag}={json.dumps(value) if isinstance(value, dict) else value}"


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise ValueError(str(ApiError.from_validation(error))) from None
    except ApiError as error:
        raise (ValueError if error.status < 500 else RuntimeError)(str(error)) from None
    except StartupError as error:
        raise RuntimeError(str(error)) from None


class Engine:
    """A model in processes of its own. Keywords are the server's flags, such as `tp_size=2`.

    `generate` answers as /generate does, and `chat` as /v1/chat/completions. Given a list of
    prompts or conversations, they return a list. With `stream=True` they return an iterator of
    one prompt's chunks. A mistake raises ValueError, and a failed engine RuntimeError.
    """

    def __init__(self, model_path: Any, **flags: Any) -> None:
        arguments = _as_arguments({"model_path": model_path, **flags})
        options = parse_options(list(arguments), server_parser(kind=_RaisingParser))
        if options.node_rank:
            raise ValueError("an Engine is node 0: start the other nodes with `finback serve`")
        with _plain_errors():
            shape, self._ranks = options.shape(), Ranks(options)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

        async def start() -> Service:
            client, ready = EngineClient(self._ranks), asyncio.Event()
            service = Service(options, shape, client)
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

    def generate(self, prompt: Any, sampling_params: Json | None = None, **fields: Any) -> Any:
        """`prompt` is a text or a list of token ids, or a list of either."""
        return self._blocking(*_generate_calls(prompt, sampling_params, fields))

    def chat(self, messages: list[Any], **fields: Any) -> Any:
        return self._blocking(*_chat_calls(messages, fields))

    async def async_generate(
        self, prompt: Any, sampling_params: Json | None = None, **fields: Any
    ) -> Any:
        return await self._awaiting(*_generate_calls(prompt, sampling_params, fields))

    async def async_chat(self, messages: list[Any], **fields: Any) -> Any:
        return await self._awaiting(*_chat_calls(messages, fields))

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

    @contextmanager
    def _stream(self, translate: Translate, body: Json) -> Iterator[AsyncGenerator[Json, None]]:
        """A reader that stops early ends the generation."""
        source = self._chunks(translate, body)
        try:
            yield source
        finally:
            with suppress(RuntimeError):
                self._submit(source.aclose())

    def _blocking(self, translate: Translate, bodies: Json | list[Json]) -> Any:
        def chunks(body: Json) -> Iterator[Json]:
            with self._stream(translate, body) as source:
                while chunk := self._wait(_following(source)):
                    yield chunk

        if isinstance(bodies, dict) and bodies.get("stream"):
            return chunks(bodies)
        return self._wait(self._replies(translate, bodies))

    async def _awaiting(self, translate: Translate, bodies: Json | list[Json]) -> Any:
        async def chunks(body: Json) -> AsyncGenerator[Json, None]:
            with self._stream(translate, body) as source:
                while chunk := await self._await(_following(source)):
                    yield chunk

        if isinstance(bodies, dict) and bodies.get("stream"):
            return chunks(bodies)
        return await self._await(self._replies(translate, bodies))

    def _translate(self, translate: Translate, body: Json) -> Translation:
        return translate(self._service, bytearray(msgspec.json.encode(body)))

    async def _chunks(self, translate: Translate, body: Json) -> AsyncGenerator[Json, None]:
        translation = self._translate(translate, body)
        with closing(await self._service.start(translation.jobs, streamed=True)) as generation:
            async for delta in generation.deltas():
                for chunk in translation.chunks(generation, delta):
                    yield chunk
            for chunk in translation.last_chunks(generation):
                yield chunk

    async def _replies(self, translate: Translate, bodies: Json | list[Json]) -> Any:
        async def reply(translation: Translation) -> Any:
            with closing(await self._service.start(translation.jobs, streamed=False)) as generation:
                await generation.finished()
                bar.update()
                return translation.reply(generation)

        many = bodies if isinstance(bodies, list) else [bodies]
        translations = [self._translate(translate, body) for body in many]
        if any(translation.streamed for translation in translations):
            raise ValueError("stream takes one prompt")
        with tqdm(total=len(many), unit="prompt", disable=len(many) < 2) as bar:
            replies = await asyncio.gather(*map(reply, translations))
        return replies if isinstance(bodies, list) else replies[0]


async def _following(source: AsyncGenerator[Json, None]) -> Json | None:
    return await anext(source, None)


def _generate_calls(prompt: Any, params: Json | None, fields: Json) -> tuple[Translate, Any]:
    def body(one: Any) -> Json:
        return {
            "text" if isinstance(one, str) else "input_ids": one,
            "sampling_params": params,
            **fields,
        }

    return Generate, list(map(body, prompt)) if is_batch(prompt) or prompt == [] else body(prompt)


def _chat_calls(messages: list[Any], fields: Json) -> tuple[Translate, Any]:
    if messages and isinstance(messages[0], dict):
        return Chat, {"messages": messages, **fields}
    return Chat, [{"messages": each, **fields} for each in messages]
