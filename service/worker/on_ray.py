"""The same worker as replicas on Ray Serve.

Each replica is the parent of its own releases. Ray's rolling update would do for a reload only on
a cluster with a spare GPU, and it cuts long streams short.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import Future
from typing import Any

import ray
from ray import serve
from ray.exceptions import ActorAlreadyExistsError
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException
from starlette.routing import Router
from starlette.types import ASGIApp

from ..errors import UserError
from .hosting.loading import Selection
from .http.listening import address, is_loopback, listen, warn_if_open
from .logs import log_to_stderr
from .relay import Relay
from .releases import Releases
from .settings import Settings
from .signals import Hangups, exit_now, stop_on_signal

_log = logging.getLogger(__name__)
_BEAT_SECONDS = 2
_SECONDS_TO_DELETE = 60
_NAME = "shapebuckets"
_GPU_MEMORY_VARIABLES = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where on the cluster a worker is asked to answer, and on how much of it."""

    host: str
    port: int
    route_prefix: str | None
    replicas: int
    gpus_per_replica: float

    def __post_init__(self) -> None:
        if self.route_prefix and not re.fullmatch(r"/|(/[\w-]+)+", self.route_prefix, re.ASCII):
            raise UserError(f"--route-prefix is {self.route_prefix!r}; write a path such as /team")


class Roster:
    """The replicas that have been heard from lately, for Prometheus's HTTP service discovery.

    It also counts the reloads that have been asked for, which each replica learns at its next beat.
    """

    def __init__(self) -> None:
        self._heard: dict[str, tuple[float, dict[str, str]]] = {}
        self._reloads = 0

    async def reloads(self, more: int = 0) -> int:
        self._reloads += more
        return self._reloads

    async def beat(self, target: str, labels: dict[str, str]) -> int:
        now = time.monotonic()
        self._heard = {k: v for k, v in self._heard.items() if now - v[0] < 5 * _BEAT_SECONDS}
        self._heard[target] = now, labels
        return self._reloads

    async def targets(self) -> list[dict[str, Any]]:
        return [{"targets": [at], "labels": labels} for at, (_, labels) in self._heard.items()]


class Replica:
    """Through Ray's proxy a scrape would reach any replica, so each lists its release's port."""

    async def __init__(  # type: ignore[misc]  # Ray awaits it
        self, selection: Selection, settings: Settings, proxy_host: str, roster: Any
    ) -> None:
        log_to_stderr(settings.log_format)
        self._roster = roster
        self._reloads_asked = self._reloads_begun = await roster.reloads.remote()
        host = proxy_host if is_loopback(proxy_host) else ray.util.get_node_ip_address()
        listener = listen(host, 0)
        target = address(*listener.getsockname()[:2])
        os.environ["FORWARDED_ALLOW_IPS"] = listener.getsockname()[0]  # so the log has the client
        self._releases = Releases(selection, settings, proxy_host, listener)
        ready: Future[None] = Future()
        self._parent = threading.Thread(target=self._run, args=[ready], name="parent", daemon=True)
        self._parent.start()
        await asyncio.wrap_future(ready)
        self._relay = Relay(f"http://{target}", roster.targets.remote)
        self._heart = asyncio.create_task(self._beat(target))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return Router(default=self._relay)  # which also answers ASGI's lifespan events

    async def check_health(self) -> None:
        """Ray replaces a replica for which this keeps raising."""
        if not await self._relay.is_ready():
            raise RuntimeError("a model is stuck: a run has lasted past --max-run-seconds")

    def _run(self, ready: Future[None]) -> None:
        try:
            self._releases.run(lambda: ready.set_result(None), self._take_reload)
        except (UserError, ImportError) as error:
            _log.error("%s", error)
            if not ready.done():
                return ready.set_exception(error)
        if not self._releases.is_stopping:
            exit_now(1)  # Ray sees that at once, and a failed health check only much later

    def _take_reload(self) -> bool:
        begun, self._reloads_begun = self._reloads_begun, self._reloads_asked
        return bool(begun != self._reloads_begun)

    async def _beat(self, target: str) -> None:
        replica = serve.get_replica_context().replica_id.unique_id
        labels = {"replica": replica, "__meta_pid": str(os.getpid())}
        while True:
            beat = self._roster.beat.remote(target, labels)
            (reloads,) = await asyncio.gather(beat, return_exceptions=True)
            if isinstance(reloads, int):
                self._reloads_asked = reloads
            await asyncio.sleep(_BEAT_SECONDS)

    def __del__(self) -> None:
        if hasattr(self, "_parent"):
            self._releases.stop()
            self._parent.join()


def gpu_memory_variables(gpus: float) -> dict[str, str]:
    """A replica with a fraction of a GPU may take that fraction of JAX's usual 75%."""
    if chosen := {name: os.environ[name] for name in _GPU_MEMORY_VARIABLES if name in os.environ}:
        return chosen
    return {"XLA_PYTHON_CLIENT_MEM_FRACTION": f"{0.75 * gpus:g}"} if 0 < gpus < 1 else {}


def _deployment(
    selection: Selection, settings: Settings, placement: Placement, proxy_host: str, roster: Any
) -> Any:
    if settings.cache_dir:
        settings = dataclasses.replace(settings, cache_dir=settings.cache_dir.absolute())
    # Room for the worker's own queue to fill, so that it is the worker that refuses.
    requests = 2 * (settings.max_queue + settings.max_batch)
    settings = dataclasses.replace(settings, max_connections=settings.max_connections + requests)
    gpus = placement.gpus_per_replica
    replica = serve.deployment(
        serve.ingress()(Replica),
        num_replicas=placement.replicas,
        ray_actor_options={
            "num_gpus": gpus,
            "runtime_env": {"env_vars": gpu_memory_variables(gpus)},
        },
        max_ongoing_requests=requests,
        max_queued_requests=settings.max_queue,
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=settings.max_drain_seconds,
        logging_config={"enable_access_log": False},
    )
    # The token goes in `settings`. Serve's details show a deployment's options, not its arguments.
    return replica.bind(selection, settings, proxy_host, roster)


def _application_name(prefix: str) -> str:
    return _NAME + prefix.rstrip("/").replace("/", ".")


def _claim_prefix(wanted: str | None) -> tuple[str, Any]:
    """A route prefix that no running worker has, and the roster whose name reserves it.

    The roster dies with this process, so a worker that was killed is replaced by the next.
    """
    numbered = (f"/{n}" if n > 1 else "/" for n in itertools.count(1))
    for prefix in [wanted] if wanted else numbered:
        options = {"name": _application_name(prefix), "namespace": _NAME}
        with contextlib.suppress(ActorAlreadyExistsError):
            roster = ray.remote(Roster).options(num_cpus=0, max_restarts=-1, **options).remote()
            return prefix, roster
    raise UserError(f"another worker is serving {wanted} on this cluster; change --route-prefix")


def _start_cluster(cpus: int) -> None:
    """Its processes inherit a blocked SIGHUP, so that a closed terminal lets them drain."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        ray.init("local", num_cpus=cpus, include_dashboard=False)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_serve(placement: Placement) -> tuple[str, int]:
    """The host and port of Serve's proxy. A cluster has only one, which may be running already."""
    if client := _get_global_client(raise_if_no_controller_running=False):
        host, port = str(client.http_config.host), client.http_config.port
        if host != placement.host or placement.port not in (0, port):
            _log.warning("Serve is already on this cluster, so --host and --port are ignored")
        return host, port
    with listen(placement.host, placement.port) as probe:
        port = probe.getsockname()[1]
    serve.start(http_options={"host": placement.host, "port": port})
    return placement.host, port


def _deploy(app: Any, prefix: str) -> None:
    try:
        serve.run(app, name=_application_name(prefix), route_prefix=prefix)
    except RayServeException as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise UserError(f"cannot serve {prefix}; try another --route-prefix ({cause})") from error
    except RuntimeError as error:
        cause = str(error).strip().rpartition("\n")[2].rpartition("UserError: ")[2]
        raise UserError(f"the replicas did not start: {cause}") from error


def serve_on_ray(selection: Selection, settings: Settings, placement: Placement) -> None:
    """Join the cluster in `RAY_ADDRESS`, or else start one on this machine."""
    log_to_stderr(settings.log_format)
    hangups = Hangups()
    with contextlib.suppress(SystemExit), contextlib.ExitStack() as cleanup:
        if os.environ.get("RAY_ADDRESS"):
            ray.init()
        else:
            _start_cluster(max(placement.replicas, os.cpu_count() or 1))
        cleanup.callback(ray.shutdown)
        # In place of Ray's handler, which aborts the process before a drain can finish.
        stop_on_signal(sys.exit, settings.max_drain_seconds + _SECONDS_TO_DELETE)
        prefix, roster = _claim_prefix(placement.route_prefix)
        if prefix != (placement.route_prefix or "/"):
            _log.warning("another worker is serving / on this cluster, so this one has %s", prefix)
        host, port = _start_serve(placement)
        # It drains, and leaves a shared cluster's other work alone.
        cleanup.callback(serve.delete, _application_name(prefix))
        warn_if_open(host, settings)
        _log.info("listening on http://%s%s", address(host, port), prefix.rstrip("/"))
        _deploy(_deployment(selection, settings, placement, host, roster), prefix)
        _log.info("ready with %d replicas; /replicas lists their own addresses", placement.replicas)
        while True:
            time.sleep(0.1)
            if hangups.take():
                roster.reloads.remote(1)
    _log.info("drained and stopped")
