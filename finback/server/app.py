"""The routes."""

import time

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from finback.server.errors import ApiError
from finback.server.exchange import Json, answer, json_response
from finback.server.native import Generate
from finback.server.openai import Chat, Completion
from finback.server.service import Service


async def _show_error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    assert isinstance(error, ApiError)
    return json_response(error.body(), error.status)


def build_app(service: Service) -> FastAPI:
    app, started = FastAPI(openapi_url=None), int(time.time())
    app.add_exception_handler(ApiError, _show_error)
    app.add_exception_handler(HTTPException, _show_error)

    def model_card() -> Json:
        card = {"id": service.name, "object": "model", "created": started, "owned_by": "finback"}
        return card | {"max_model_len": service.max_length}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, service, Chat)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, service, Completion)

    @app.post("/generate")
    async def generate(request: Request) -> Response:
        return await answer(request, service, Generate)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name != service.name:
            raise ApiError(f"there is no model {name!r}", "model", status=404)
        return json_response(model_card())

    @app.get("/health")
    async def health() -> Response:
        service.check_serving()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
