"""The worker's routes."""

import importlib.metadata
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from shapebuckets.hosting import Document

from ..errors import Refusal, quoted
from .auth import RequireToken
from .exchange import Endpoint, Exchange
from .inference import infer
from .lifecycle import Worker
from .logs import LogRequests
from .openai_routes import openai_routes
from .refusals import refusal_response
from .runner import Runner


def application(routes: list[Route], worker: Worker, returns_ids: bool = True) -> ASGIApp:
    token = worker.settings.token
    app = Starlette(
        routes=routes,
        middleware=[Middleware(RequireToken, token, worker.unrouted.add)] if token else [],
        exception_handlers=dict.fromkeys((Refusal, HTTPException, Exception), _error),
    )
    return LogRequests(app, worker.settings.access_log, returns_ids)


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        refusal = Refusal(error.status_code, error.detail)
        return refusal_response(request.scope, refusal, error.headers)
    if not isinstance(error, Refusal):
        error = Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "the worker failed; see its log")
    return refusal_response(request.scope, error)


def monitoring_routes(worker: Worker) -> list[Route]:
    """These are not coroutines, so Starlette runs them beside the event loop."""

    def metrics(request: Request) -> Response:
        accepted = request.headers.get("Accept", "")
        encode, content_type = prometheus_client.exposition.choose_encoder(accepted)
        return Response(encode(prometheus_client.REGISTRY), headers={"Content-Type": content_type})

    def serving(make: Callable[[], Document]) -> Callable[[Request], Response]:
        return lambda _request: Response((page := make()).body, headers=page.headers)

    return [
        # Relative, so that they work behind a proxy that strips a prefix.
        Route("/", lambda _request: RedirectResponse("dashboard")),
        Route("/dashboard/", lambda _request: RedirectResponse("../dashboard")),
        Route("/metrics", metrics),
        *(Route(path, serving(make)) for path, make in worker.board.routes.items()),
    ]


def protocol_routes(worker: Worker) -> list[Route]:
    api = _Protocol(worker)
    models = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    return [
        *(
            Route(f"{model}/infer", Endpoint(worker, api.infer), methods=["POST"])
            for model in models
        ),
        *(Route(f"{model}/ready", api.model_ready) for model in models),
        *(Route(model, api.model_metadata) for model in models),
        Route("/v2/health/live", api.live),
        Route("/v2/health/ready", api.ready),
        Route("/v2", api.metadata),
        *openai_routes(worker),
    ]


class _Protocol:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._version = importlib.metadata.version("shapebuckets")

    async def metadata(self, _request: Request) -> Response:
        extensions = ["binary_tensor_data"]
        return JSONResponse(
            {"name": "shapebuckets", "version": self._version, "extensions": extensions}
        )

    async def live(self, _request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, _request: Request) -> Response:
        return _readiness({"live": True}, self._worker.is_ready)

    async def model_ready(self, request: Request) -> Response:
        runner = self._runner(request)
        return _readiness({"name": runner.model.name}, not self._worker.why_unready(runner))

    async def model_metadata(self, request: Request) -> Response:
        runner = self._runner(request)
        self._worker.require_ready(runner)
        model = runner.model
        return JSONResponse(
            {
                "name": model.name,
                "versions": [model.version],
                "platform": "jax",
                "inputs": [vars(each.type) for each in model.inputs.values()],
                "outputs": [*map(vars, model.outputs.values())],
            }
        )

    async def infer(self, exchange: Exchange) -> Response | None:
        return await infer(exchange, exchange.route(self._runner(exchange.request)))

    def _runner(self, request: Request) -> Runner:
        name, version = request.path_params["name"], request.path_params.get("version")
        self._worker.require_loaded()
        runner = self._worker.runners.get(name)
        if runner is None:
            message = f"there is no model {quoted(name)} on this worker"
            raise Refusal(HTTPStatus.NOT_FOUND, message)
        if version not in (None, runner.model.version):
            message = f"{name} has version {runner.model.version!r}, not {quoted(version)}"
            raise Refusal(HTTPStatus.NOT_FOUND, message)
        return runner


def _readiness(body: dict[str, Any], is_ready: bool) -> Response:
    status = HTTPStatus.OK if is_ready else HTTPStatus.SERVICE_UNAVAILABLE
    return JSONResponse({**body, "ready": is_ready}, status)
