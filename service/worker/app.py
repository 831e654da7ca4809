"""The worker as an ASGI application: its routes, and what wraps them."""

from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from ..errors import Refusal
from .http.auth import RefuseOtherSites, RequireToken
from .http.listening import is_loopback
from .http.monitoring import monitoring_routes
from .http.refusals import refusal_response
from .http.request_log import LogRequests
from .lifecycle import Worker
from .protocols.openai_routes import openai_routes
from .protocols.v2_routes import v2_routes


def application(worker: Worker, host: str) -> ASGIApp:
    """`host` is the address that it will listen on."""
    guards = []
    if token := worker.settings.token:
        guards = [Middleware(RequireToken, token, worker.unrouted.add)]
    elif is_loopback(host):
        guards = [Middleware(RefuseOtherSites, host, worker.unrouted.add)]
    app = Starlette(
        routes=[*v2_routes(worker), *openai_routes(worker), *monitoring_routes(worker)],
        middleware=guards,
        exception_handlers=dict.fromkeys((Refusal, HTTPException, Exception), _error),
    )
    return LogRequests(app, worker.settings.access_log)


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        refusal = Refusal(error.status_code, error.detail)
        return refusal_response(request.scope, refusal, error.headers)
    if not isinstance(error, Refusal):
        error = Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "the worker failed; see its log")
    return refusal_response(request.scope, error)
