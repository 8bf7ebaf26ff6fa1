"""Real uvicorn on a free loopback port, in the test's own event loop."""

import asyncio
import contextlib
import socket

import uvicorn


class _Server(uvicorn.Server):
    """Says when it has started, and leaves the process's signals alone."""

    def __init__(self, config):
        super().__init__(config)
        self.ready = asyncio.Event()

    def capture_signals(self):
        return contextlib.nullcontext()

    async def startup(self, sockets=None):
        try:
            await super().startup(sockets)
        finally:
            self.ready.set()

    async def main_loop(self):
        # Uvicorn's own loop polls, which would cost every test a tenth of a second.
        await asyncio.Event().wait()


@contextlib.asynccontextmanager
async def serving(app, *, port=0):
    """Serve `app` and yield its URL. Leaving cuts every open connection, as a crash would."""
    config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none")
    server = _Server(config)
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        running = asyncio.create_task(server.serve([listener]))
        await server.ready.wait()
        try:
            yield url
        finally:
            running.cancel()
            for accepting in server.servers:
                accepting.close()
            await asyncio.sleep(0)
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.sleep(0)
            requests = list(server.server_state.tasks)
            if requests:
                _, stuck = await asyncio.wait(requests, timeout=0.2)
                for request in stuck:
                    request.cancel()
            await asyncio.gather(running, *requests, return_exceptions=True)
