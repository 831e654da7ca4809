"""The HTTP server, which takes over from the release before, and hands over to the one after.

To close a kept-alive connection would fail a request that its client is just then sending. So a
server that retires sends each connection's descriptor, between two requests, through a pair of
sockets that every release shares. The server that is accepting reads them, and carries on.
"""

import asyncio
import contextlib
import functools
import socket
import threading
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from ..settings import Settings
from .connections import LimitedConnection

_SECONDS_TO_PASS = 5


class HttpServer(threading.Thread):
    """Uvicorn on a thread of its own, so that it answers while the main one loads the models."""

    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        listener: socket.socket,
        arrivals: socket.socket,
        departures: socket.socket,
    ) -> None:
        super().__init__(name="http", daemon=True)
        self._server = _Server(app, settings, arrivals, departures)
        self._listener = listener
        self.has_ended = False

    def run(self) -> None:
        try:
            self._server.run([self._listener])
        finally:
            self.has_ended = True
            self._server.has_stopped_accepting.set()

    def drain(self) -> None:
        """Stop listening, and end once the accepted requests are answered or the time is up."""
        self._server.should_exit = True

    def retire(self) -> None:
        """Returns once it accepts no more. It ends after its last request, however long that is."""
        self._server.should_retire = True
        self._server.has_stopped_accepting.wait()


class _Server(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, settings: Settings, arrivals: socket.socket, departures: socket.socket
    ) -> None:
        connection: Any = functools.partial(LimitedConnection, settings)
        config = uvicorn.Config(
            app,
            http=connection,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # longer than a load balancer's usual minute
            timeout_graceful_shutdown=settings.max_drain_seconds,  # type: ignore[arg-type]
        )
        super().__init__(config)
        self._settings = settings
        arrivals.setblocking(False)
        departures.settimeout(_SECONDS_TO_PASS)
        self._arrivals, self._departures = arrivals, departures
        self.should_retire = False
        self.has_stopped_accepting = threading.Event()

    async def main_loop(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._arrivals, self._adopt)
        await super().main_loop()
        loop.remove_reader(self._arrivals)

    async def on_tick(self, counter: int) -> bool:
        # What is left to send is then within the limit of a drain, as a client may never read it.
        has_finished = self.should_retire and self._retire()
        return await super().on_tick(counter) or has_finished

    def _retire(self) -> bool:
        """Whether there is nothing left to answer."""
        was_accepting = not self.has_stopped_accepting.is_set()
        if was_accepting:
            asyncio.get_running_loop().remove_reader(self._arrivals)
            for server in self.servers:
                server.close()
        connections: list[Any] = [*self.server_state.connections]
        for connection in connections:
            connection.leave_when_idle(self._pass_on)
        self.has_stopped_accepting.set()
        # A connection that has just been accepted is not in the list until the next tick.
        is_busy = was_accepting or self.server_state.tasks
        return not is_busy and all(each.transport.is_closing() for each in connections)

    def _pass_on(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the next release is stopping, so it closes instead
            socket.send_fds(self._departures, [b"."], [connection.fileno()])

    def _adopt(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for descriptor in socket.recv_fds(self._arrivals, 1, 1)[1]:
                task = asyncio.create_task(self._carry_on(socket.socket(fileno=descriptor)))
                self.server_state.tasks.add(task)
                task.add_done_callback(self.server_state.tasks.discard)

    async def _carry_on(self, connection: socket.socket) -> None:
        def protocol() -> LimitedConnection:
            state = {"server_state": self.server_state, "app_state": self.lifespan.state}
            return LimitedConnection(self._settings, True, config=self.config, **state)

        connection.set_inheritable(False)
        await asyncio.get_running_loop().connect_accepted_socket(protocol, connection)
