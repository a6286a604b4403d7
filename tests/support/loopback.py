"""A loopback HTTP server that records its requests, and misbehaves when a test says so."""

import json
import socket
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    route: str
    url: str
    token: str | None
    body: bytes


@dataclass
class Reply(Exception):
    status: int = 200
    body: bytes = b"{}"
    headers: dict = field(default_factory=dict)
    cut: bool = False


@dataclass
class _Fault:
    route: str
    matching: str
    times: float
    act: Callable


def json_reply(value, **options):
    return Reply(body=json.dumps(value).encode(), **options)


def error_reply(status, code="", message="refused"):
    headers = {"X-Error-Code": code, "X-Error-Message": message}
    return json_reply({"error": message}, status=status, headers=headers)


class Loopback:
    """A subclass has `handle(method, url, headers, body)`, which calls `serve`."""

    def __init__(self, tls=None):
        """`tls` is a file with a key and its certificate."""
        self.requests = []
        self._faults = []
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """From now on connections are refused."""
        if not self._closed.is_set():
            self._closed.set()
            self._server.shutdown()
            self._server.server_close()

    def seen(self, route, matching=""):
        return [each for each in self.requests if each.route == route and matching in each.url]

    # Faults. Each meets the next `times` requests to a route ("*": any) whose URL has `matching`.

    def intercept(self, route, act, *, times=1, matching=""):
        """`act(answer)` returns the reply; `answer()` handles the request as usual."""
        self._faults.append(_Fault(route, matching, times, act))

    def fail(self, route, status, *, message="refused", headers=None, landed=False, **which):
        """With `landed`, the request takes effect all the same."""

        def act(answer):
            if landed:
                answer()
            reply = error_reply(status, message=message)
            reply.headers.update(headers or {})
            return reply

        self.intercept(route, act, **which)

    def hang(self, route="*", **which):
        def act(_):
            self._closed.wait()
            return error_reply(503)

        self.intercept(route, act, **{"times": float("inf"), **which})

    def cut(self, route="download", **which):
        """Closes the connection half way through the body."""
        self.intercept(route, lambda answer: replace(answer(), cut=True), **which)

    def corrupt(self, route="download", **which):
        """Sends other bytes of the right length."""
        self.spoil(route, lambda body: body[::-1], **which)

    def spoil(self, route, change, **which):
        """Sends `change(body)` as a whole reply of success, with the true reply's ETag."""

        def act(answer):
            reply = answer()
            tags = {name: value for name, value in reply.headers.items() if name == "Etag"}
            return Reply(body=change(reply.body), headers=tags)

        self.intercept(route, act, **which)

    def heal(self):
        self._faults.clear()

    def serve(self, request, answer):
        act = None
        with self._lock:
            self.requests.append(request)
            for fault in self._faults:
                hit = fault.route in ("*", request.route) and fault.matching in request.url
                if hit and fault.times > 0:
                    fault.times -= 1
                    act = fault.act
                    break
        return act(answer) if act else answer()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True

    def _respond(self):
        owner = self.server.owner
        if owner._closed.is_set():
            raise ConnectionAbortedError
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = owner.handle(self.command, self.path, self.headers, body)
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body[: len(reply.body) // 2] if reply.cut else reply.body)
        if reply.cut:
            self.connection.shutdown(socket.SHUT_RDWR)
            self.close_connection = True

    do_GET = do_POST = do_PUT = do_HEAD = do_CONNECT = do_DELETE = _respond

    def log_message(self, *_):
        pass
