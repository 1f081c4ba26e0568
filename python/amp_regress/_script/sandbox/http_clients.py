"""Puts each request of Python's HTTP clients to `answer_for` before any connection is made."""

import contextlib
import functools
import io
import socket
import sys
import threading
from types import ModuleType
from typing import Any

from amp_regress._script.sandbox.answers import Answer, answer_for
from amp_regress._script.sandbox.library import guarded


def guard_http_client(module: ModuleType) -> None:
    connection = module.HTTPConnection
    putrequest, send = connection.putrequest, connection.send

    @functools.wraps(putrequest)
    def choose_socket(self: Any, method: str, url: str, *args: Any, **kwargs: Any) -> None:
        putrequest(self, method, url, *args, **kwargs)
        # With a tunnel, the connection's own host is the proxy.
        host, port = vars(self).get("_tunnel_host"), vars(self).get("_tunnel_port")
        scheme = "https" if self.default_port == module.HTTPS_PORT else "http"
        answer = answer_for(method, _whole_url(scheme, host or self.host, port or self.port, url))
        if answer is not None:
            if self.sock is not None:
                self.sock.close()
            self.sock = _AnsweringSocket(answer)

    @functools.wraps(send)
    def send_guarded(self: Any, data: Any) -> None:
        with guarded():
            send(self, data)

    connection.putrequest = choose_socket
    connection.send = send_guarded
    connection.connect = guarded()(connection.connect)


def guard_urllib3(module: ModuleType) -> None:
    """It builds on http.client, but for HTTPS it connects before it names the method."""
    urlopen = module.HTTPConnectionPool.urlopen
    response = sys.modules[f"{module.__package__}.response"].HTTPResponse

    @functools.wraps(urlopen)
    def answer_or_open(self: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
        answer = answer_for(method, _whole_url(self.scheme, self.host, self.port, url))
        if answer is None:
            with guarded():
                return urlopen(self, method, url, *args, **kwargs)
        return response(
            io.BytesIO(answer.body),
            headers=answer.headers,
            status=answer.status,
            preload_content=kwargs.get("preload_content", True),
        )

    module.HTTPConnectionPool.urlopen = answer_or_open


def guard_httpx(module: ModuleType) -> None:
    handle = module.HTTPTransport.handle_request
    handle_async = module.AsyncHTTPTransport.handle_async_request

    def response_to(request: Any) -> Any:
        answer = answer_for(request.method, str(request.url))
        return answer and module.Response(
            answer.status, headers=answer.headers, stream=module.ByteStream(answer.body)
        )

    @functools.wraps(handle)
    def answer_or_handle(self: Any, request: Any) -> Any:
        with guarded():
            return response_to(request) or handle(self, request)

    @functools.wraps(handle_async)
    async def answer_or_handle_async(self: Any, request: Any) -> Any:
        with guarded():
            return response_to(request) or await handle_async(self, request)

    module.HTTPTransport.handle_request = answer_or_handle
    module.AsyncHTTPTransport.handle_async_request = answer_or_handle_async


def guard_aiohttp(module: ModuleType) -> None:
    """Its responses cannot be made by hand, so it gets a connection to a thread that answers."""
    connect = module.BaseConnector.connect
    asyncio = sys.modules["asyncio"]

    @functools.wraps(connect)
    async def answer_or_connect(self: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        answer = answer_for(req.method, str(req.url))
        if answer is None:
            with guarded():
                return await connect(self, req, *args, **kwargs)
        ours, theirs = socket.socketpair()
        threading.Thread(target=_answer_on, args=(ours, answer), daemon=True).start()
        loop = asyncio.get_running_loop()
        _, protocol = await loop.create_connection(
            lambda: module.ResponseHandler(loop), sock=theirs
        )
        return module.Connection(self, req.connection_key, protocol, loop)

    module.BaseConnector.connect = answer_or_connect


def _whole_url(scheme: str, host: str, port: int | None, target: str) -> str:
    if target.startswith(("http://", "https://")):
        return target
    host = f"[{host.strip('[]')}]" if ":" in host else host
    is_usual = (scheme, port) in (("http", 80), ("https", 443)) or port is None
    return f"{scheme}://{host}{'' if is_usual else f':{port}'}/{target.removeprefix('/')}"


def _answer_on(connection: socket.socket, answer: Answer) -> None:
    with connection, contextlib.suppress(OSError):
        connection.recv(1)
        connection.sendall(bytes(answer))
        while connection.recv(1 << 16):
            pass


class _AnsweringSocket:
    """Takes the place of a connection to the server."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    def sendall(self, data: object) -> None:
        """Drops the request."""

    def settimeout(self, seconds: float | None) -> None:
        """The answer never has to be waited for."""

    def close(self) -> None:
        """There is nothing to release."""

    def makefile(self, mode: str) -> io.BytesIO:
        return io.BytesIO(bytes(self._answer))
