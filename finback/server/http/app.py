"""The routes."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from finback.server.api import info
from finback.server.api.anthropic import Messages, count_tokens
from finback.server.api.chat import Chat
from finback.server.api.completions import Completion
from finback.server.api.responses import Responses, Store
from finback.server.api.sglang import Generate
from finback.server.errors import ApiError
from finback.server.http.auth import KeyGate
from finback.server.http.exchange import Translate, answer, error_response, json_response, parse
from finback.server.schemas import Json, SamplingParams
from finback.server.service import Service
from finback.server.text.tokenizer import Encoded

HEALTH_SECONDS = 20


async def _show_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    assert isinstance(error, ApiError)
    return error_response(request.scope["path"], error)


def _add_generating_routes(app: FastAPI, service: Service) -> None:
    store = Store()
    dialects: dict[str, Translate] = {
        "/v1/chat/completions": Chat,
        "/v1/completions": Completion,
        "/generate": Generate,
        "/v1/responses": partial(Responses, store),
        "/v1/messages": Messages,
    }
    for path, translate in dialects.items():
        app.add_route(path, partial(answer, service=service, translate=translate), ["POST"])

    @app.get("/v1/responses/{name}")
    async def stored_response(name: str) -> Response:
        return json_response(store.get(name)[0])


def _add_inspecting_routes(app: FastAPI, service: Service) -> None:
    async def tell(_: Request, facts: Callable[[Service], Json]) -> Response:
        return json_response(facts(service))

    async def work_out(request: Request, read: Callable[[Service, bytearray], Json]) -> Response:
        return json_response(await parse(request, service, read))

    for facts in (info.model_info, info.server_info, info.tokenizer_info):
        for prefix in ("/", "/get_"):
            app.add_route(prefix + facts.__name__, partial(tell, facts=facts), ["GET"])
    app.add_route("/tokenize", partial(work_out, read=info.tokenize), ["POST"])
    app.add_route("/detokenize", partial(work_out, read=info.detokenize), ["POST"])
    app.add_route("/v1/messages/count_tokens", partial(work_out, read=count_tokens), ["POST"])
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
        return Response()

    @app.get("/health_generate")
    async def health_generate() -> Response:
        """A busy server is not asked: the watchdog sees to it that its steps finish."""
        service.check_serving()
        if not service.engine.open:
            jobs = service.jobs([Encoded([0])], [SamplingParams(temperature=0)], 1)
            with closing(await service.start(jobs, streamed=False)) as generation:
                try:
                    await asyncio.wait_for(generation.finished(), HEALTH_SECONDS)
                except TimeoutError:
                    raise ApiError("the engine did not answer in time", status=503) from None
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.api_route("/flush_cache", methods=["GET", "POST"])
    async def flush_cache() -> Response:
        service.check_serving()
        if service.engine.open:
            raise ApiError("the cache cannot be flushed while requests run or wait")
        service.engine.flush()
        return Response("Cache flushed.\n", media_type="text/plain")


def build_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_exception_handler(ApiError, _show_error)
    app.add_exception_handler(HTTPException, _show_error)
    if service.options.api_key:
        app.add_middleware(KeyGate, keys=service.options.api_key)
    _add_generating_routes(app, service)
    _add_inspecting_routes(app, service)
    _add_operating_routes(app, service)
    return app
