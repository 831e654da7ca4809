"""The same worker as replicas on Ray Serve."""

import asyncio
import dataclasses
import logging
import os
import signal
import threading
import time
from typing import Any

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from ..errors import UserError
from .app import application, monitoring_routes, protocol_routes
from .lifecycle import Worker
from .loading import Selection
from .server import LOOPBACK, address, http_server, listen, log_to_stderr
from .settings import TOKEN_VARIABLE, Settings

_log = logging.getLogger(__name__)
_BEAT_SECONDS = 2
_APPLICATION = "shapebuckets"


class Roster:
    """The replicas that have been heard from lately, for Prometheus's HTTP service discovery."""

    def __init__(self) -> None:
        self._heard: dict[str, tuple[float, dict[str, str]]] = {}

    async def beat(self, target: str, labels: dict[str, str]) -> None:
        now = time.monotonic()
        self._heard = {k: v for k, v in self._heard.items() if now - v[0] < 5 * _BEAT_SECONDS}
        self._heard[target] = now, labels

    async def targets(self) -> list[dict[str, Any]]:
        return [{"targets": [at], "labels": labels} for at, (_, labels) in self._heard.items()]


class Replica:
    """Through Ray's proxy a scrape would reach any replica, so each also has a port of its own."""

    async def __init__(  # type: ignore[misc]  # Ray awaits it
        self, selection: Selection, settings: Settings, host: str, roster: Any
    ) -> None:
        log_to_stderr()
        self._worker = await asyncio.to_thread(_warm_worker, selection, settings)
        self._roster = roster
        listener = listen(host if host in LOOPBACK else ray.util.get_node_ip_address(), 0)
        monitoring = http_server(application(monitoring_routes(self._worker)))
        threading.Thread(target=monitoring.run, args=[[listener]], daemon=True).start()
        self._heart = asyncio.create_task(self._beat(address(*listener.getsockname()[:2])))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        routes = protocol_routes(self._worker) + monitoring_routes(self._worker)
        return application([*routes, Route("/replicas", self._replicas)])

    async def _replicas(self, _request: Request) -> Response:
        return JSONResponse(await self._roster.targets.remote())

    async def _beat(self, target: str) -> None:
        replica = serve.get_replica_context().replica_id.unique_id
        labels = {"replica": replica, "__meta_pid": str(os.getpid())}
        while True:
            await asyncio.gather(self._roster.beat.remote(target, labels), return_exceptions=True)
            await asyncio.sleep(_BEAT_SECONDS)

    def __del__(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.close()


def _warm_worker(selection: Selection, settings: Settings) -> Worker:
    worker = Worker(selection.load(), settings)
    worker.warm_up()
    return worker


def _deployment(
    selection: Selection, settings: Settings, host: str, replicas: int, gpus: float, roster: Any
) -> Any:
    if settings.cache_dir:
        settings = dataclasses.replace(settings, cache_dir=settings.cache_dir.absolute())
    token = {TOKEN_VARIABLE: os.environ.get(TOKEN_VARIABLE, "")}
    replica = serve.deployment(
        serve.ingress()(Replica),
        num_replicas=replicas,
        ray_actor_options={"num_gpus": gpus, "runtime_env": {"env_vars": token}},
        # Room for the worker's own queue to fill, so that it is the worker that refuses.
        max_ongoing_requests=2 * (settings.max_queue + settings.max_batch),
        max_queued_requests=settings.max_queue,
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=2 * settings.max_queue_seconds,
        logging_config={"enable_access_log": False},
    )
    return replica.bind(selection, settings, host, roster)


def serve_on_ray(
    selection: Selection, settings: Settings, host: str, port: int, replicas: int, gpus: float
) -> None:
    """Join the cluster in `RAY_ADDRESS`, or else start one on this machine."""
    log_to_stderr()
    with listen(host, port) as probe:
        port = probe.getsockname()[1]
    if not os.environ.get("RAY_ADDRESS"):
        cpus = max(replicas, os.cpu_count() or 1)
        ray.init("local", num_cpus=cpus, include_dashboard=False)
    stop = threading.Event()
    roster = ray.remote(Roster).options(num_cpus=0, max_restarts=-1).remote()
    try:
        serve.start(http_options={"host": host, "port": port})
        _log.info("listening on http://%s", address(host, port))
        try:
            app = _deployment(selection, settings, host, replicas, gpus, roster)
            serve.run(app, name=_APPLICATION)
        except RuntimeError as error:
            cause = str(error).strip().rpartition("\n")[2].rpartition("UserError: ")[2]
            raise UserError(f"the replicas did not start: {cause}") from error
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        _log.info("ready with %d replicas; /replicas lists their own addresses", replicas)
        stop.wait()
    finally:
        serve.delete(_APPLICATION)  # it drains, and leaves a shared cluster's other work alone
        ray.shutdown()
    _log.info("drained and stopped")
