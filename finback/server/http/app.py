"""The routes."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from finback.engine.client import STALL_SECONDS
from finback.server.api import info
from finback.server.api.anthropic.reply import Messages, count_input_tokens
from finback.server.api.base import Adapt
from finback.server.api.chat import Chat
from finback.server.api.completions import Completion
from finback.server.api.responses.reply import Responses
from finback.server.api.responses.store import STORED_BYTES, Store
from finback.server.api.sglang import Generate
from finback.server.api.training import TRAINER_CALLS, TrainerCall, check_enabled
from finback.server.errors import ApiError
from finback.server.generation import Caller
from finback.server.http.body import Bodies
from finback.server.http.exchange import Reply, error_response, json_response
from finback.server.http.middleware import Gate
from finback.server.schemas import Label, SamplingParams, Schema
from finback.server.service import Service
from finback.server.text.tokenizer import Encoded


class AbortRequest(Schema):
    rid: Label = ""
    abort_all: bool = False


async def _show_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    assert isinstance(error, ApiError)
    return error_response(request.scope["path"], error)


def _add_generating_routes(app: FastAPI, service: Service, bodies: Bodies) -> None:
    keys = max(len(service.options.api_key), 1)
    stores = [Store(STORED_BYTES // keys) for _ in range(keys)]

    async def answer(request: Request, adapt: Adapt, quick: bool = True) -> Response:
        caller = request.scope["caller"]
        adapter = await bodies.parse(request, partial(adapt, service, caller.key), quick)
        generation = await service.start(adapter.jobs, adapter.streamed, caller, adapter.names)
        return Reply(generation, adapter, service.metrics)

    async def respond(request: Request) -> Response:
        # A short body may name a long history.
        store = stores[request.scope["caller"].key]
        return await answer(request, partial(Responses, store), quick=False)

    for kind in (Chat, Completion, Generate, Messages):
        app.add_route(kind.route, partial(answer, adapt=kind), ["POST"])
    app.add_route(Responses.route, respond, ["POST"])

    @app.get("/v1/responses/{name}")
    async def stored_response(request: Request, name: str) -> Response:
        # A client would read the plain reply as a stream with no events.
        if request.query_params.get("stream", "false") != "false":
            raise ApiError("stream is not supported here: only the result is stored", "stream")
        stored = stores[request.scope["caller"].key].response(name)
        return Response(stored, media_type="application/json")

    @app.post("/abort_request")
    async def abort_request(request: Request) -> Response:
        asked = await bodies.parse(request, AbortRequest.model_validate)
        if not asked.rid and not asked.abort_all:
            raise ApiError("give a rid, or abort_all", "rid")
        service.abort(request.scope["caller"].key, None if asked.abort_all else asked.rid)
        return Response()


def _add_inspecting_routes(app: FastAPI, service: Service, bodies: Bodies) -> None:
    async def tell(_: Request, facts: Callable[[Service], Any]) -> Response:
        return json_response(facts(service))

    async def work_out(request: Request, read: Callable[[Service, int, Any], Any]) -> Response:
        key = request.scope["caller"].key
        return json_response(await bodies.parse(request, partial(read, service, key)))

    for facts in (info.model_info, info.server_info, info.tokenizer_info, info.weight_version):
        for prefix in ("/", "/get_"):
            app.add_route(prefix + facts.__name__, partial(tell, facts=facts), ["GET"])
    app.add_route("/v1/loads", partial(tell, facts=info.loads), ["GET"])
    app.add_route("/get_load", partial(tell, facts=info.short_loads), ["GET"])
    app.add_route("/tokenize", partial(work_out, read=info.tokenize), ["POST"])
    app.add_route("/detokenize", partial(work_out, read=info.detokenize), ["POST"])
    app.add_route("/v1/messages/count_tokens", partial(work_out, read=count_input_tokens), ["POST"])
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "finback",
    }

    @app.get("/v1/models")
    async def models() -> Response:
        data = [card | {"max_model_len": service.max_length}]
        return json_response({"object": "list", "data": data})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name != service.name:
            raise ApiError(f"there is no model {name!r}", "model", status=404)
        return json_response(card | {"max_model_len": service.max_length})


def _add_operating_routes(app: FastAPI, service: Service) -> None:
    @app.get("/health")
    async def health() -> Response:
        service.check_serving()
        if service.engine.silence() >= STALL_SECONDS:
            raise ApiError(f"the engine has not answered for {STALL_SECONDS} s", status=503)
        return Response()

    @app.get("/health_generate")
    async def health_generate() -> Response:
        """Only an idle engine is given work. Either way it is judged by its silence alone."""
        await health()
        if not service.engine.open and not service.updates.is_paused:
            jobs = service.jobs.build([Encoded([0])], [SamplingParams(temperature=0)], 1)
            generation = await service.start(jobs, streamed=False, caller=Caller())
            with closing(generation), suppress(TimeoutError):
                await asyncio.wait_for(generation.finished(), STALL_SECONDS + 0.5)
        return await health()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.api_route("/flush_cache", methods=["GET", "POST"])
    async def flush_cache() -> Response:
        service.check_serving()
        # A trainer flushes in a pause, where requests may wait. Those hold no pages.
        only_held = service.updates.is_paused and not service.engine.load.running
        if service.engine.open and not only_held:
            raise ApiError("the cache cannot be flushed while requests run or wait")
        await service.engine.flush()
        service.check_serving()
        return Response("Cache flushed.\n", media_type="text/plain")


def _add_training_routes(app: FastAPI, service: Service, bodies: Bodies) -> None:
    async def answer(request: Request, kind: type[TrainerCall]) -> Response:
        try:
            check_enabled(service)
            call = await bodies.parse(request, kind.model_validate, empty=b"{}")
            return json_response(await call.answer(service))
        except ApiError as error:
            refusal = {"success": False, "message": error.message(kind.route)}  # SGLang's shape
            return json_response(refusal | error.body(kind.route), error.status)

    for kind in TRAINER_CALLS:
        app.add_route(kind.route, partial(answer, kind=kind), ["POST"])


def build_app(service: Service) -> ASGIApp:
    # Or each request would look for OpenTelemetry providers, which finback never sets.
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    app.add_exception_handler(ApiError, _show_error)
    app.add_exception_handler(HTTPException, _show_error)
    bodies = Bodies()
    _add_generating_routes(app, service, bodies)
    _add_inspecting_routes(app, service, bodies)
    _add_operating_routes(app, service)
    _add_training_routes(app, service, bodies)
    # Around all of it, so that it also sees the 500 for a fault of ours.
    return Gate(app, service.options.api_key, service.metrics)
