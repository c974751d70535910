"""An HTTP proxy between one of gpuherd's programs and the real API server."""

import asyncio
import socket
import ssl
from contextlib import suppress
from http import HTTPStatus

import aiohttp
from aiohttp import web

_PASSED_ON = ("Accept", "Authorization", "Content-Type", "Retry-After", "User-Agent")


class HttpProxy:
    """Forwards requests, or answers 429 while `throttling`. Any other answer, 410 too, is the server's."""

    def __init__(self, listener: socket.socket, tls: ssl.SSLContext, server: aiohttp.ClientSession) -> None:
        self.port: int = listener.getsockname()[1]
        self.throttling = False
        self.throttled = 0
        self.expired = 0  # watches that the server has answered with 410
        self._listener = listener
        self._tls = tls
        self._server = server
        self._watches: dict[aiohttp.ClientResponse, str] = {}
        self._outdated: set[str] = set()

    async def run(self) -> None:
        server = web.Server(self._answer, access_log=None, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await runner.setup()
        try:
            await web.SockSite(runner, self._listener, ssl_context=self._tls).start()
            await asyncio.Future()
        finally:
            # A TLS shutdown would wait for the program's answer, which may come after the event loop's end.
            for connection in server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    def expire_watches(self) -> None:
        """Ends the open watches, and makes each resume from a version that the server has forgotten."""
        for answer, selection in self._watches.items():
            self._outdated.add(selection)
            answer.close()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if self.throttling:
            self.throttled += 1
            return web.Response(status=HTTPStatus.TOO_MANY_REQUESTS, headers={"Retry-After": "1"})
        response = web.StreamResponse()
        with suppress(aiohttp.ClientError, OSError):
            await self._pass_on(request, response)
            return response
        if request.transport:
            request.transport.abort()  # as the server's own end was
        return response

    async def _pass_on(self, request: web.BaseRequest, response: web.StreamResponse) -> None:
        query = dict(request.query)
        selection = f"{request.path} {query.get('fieldSelector')} {query.get('labelSelector')}"
        if outdated := "watch" in query and selection in self._outdated:
            self._outdated.remove(selection)
            query |= {"resourceVersion": "1"} if query.get("resourceVersion") else {}
        headers = {name: request.headers[name] for name in _PASSED_ON if name in request.headers}
        async with self._server.request(
            request.method, request.path, params=query, headers=headers, data=await request.read() or None
        ) as answer:
            response.set_status(answer.status)
            response.headers.update(
                {name: answer.headers[name] for name in _PASSED_ON if name in answer.headers}
            )
            self._watches |= {answer: selection} if "watch" in query else {}
            try:
                await response.prepare(request)
                async for data in answer.content.iter_any():
                    self.expired += outdated and b'"code":410' in data
                    await response.write(data)
            finally:
                self._watches.pop(answer, None)
