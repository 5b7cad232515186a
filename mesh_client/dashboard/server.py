"""Serves the page and its data over HTTP, on loopback, to whoever has the token."""

import asyncio
import json
import secrets
from collections.abc import Callable
from typing import Any

import grpc
from tornado import httpserver, netutil, web

from mesh_client.dashboard.page import build_page
from mesh_client.dashboard.questions import Questions
from mesh_server.history.reader import HistoryError
from mesh_server.model.ranks import parse_ranks

_ADDRESS = "127.0.0.1"
# Any port is accepted, since an SSH tunnel may have another at its near end.
_HOST_NAMES = (_ADDRESS, "localhost", "[::1]")
_MOST_LINES = 1000
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Content-Type": "text/plain; charset=utf-8",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


async def serve(questions: Questions, port: int, on_listening: Callable[[str], object]) -> None:
    """Serve until cancelled. `on_listening` gets the page's URL. Port 0 takes a free one."""
    token = secrets.token_urlsafe(24)
    application = web.Application(
        [("/", _PageHandler), (r"/api/(\w+)", _DataHandler, {"questions": questions})],
        default_handler_class=_MissingHandler,
        compress_response=True,
        log_function=lambda _: None,  # A request's URL has the token in it.
        token=token,
    )
    try:
        sockets = netutil.bind_sockets(port, _ADDRESS)
    except OSError as error:
        raise OSError(f"cannot listen on port {port}: {error.strerror}") from error
    server = httpserver.HTTPServer(application, max_body_size=0)
    server.add_sockets(sockets)
    try:
        on_listening(f"http://{_ADDRESS}:{sockets[0].getsockname()[1]}/?token={token}")
        await asyncio.Event().wait()
    finally:
        server.stop()
        await server.close_all_connections()


class _GuardedHandler(web.RequestHandler):
    """Lets a request through only if it names this machine and has the token."""

    def set_default_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        # A site whose name has been pointed at this machine still sends its own name.
        if self.request.host_name not in _HOST_NAMES:
            self.refuse(403, f"The dashboard answers only as {_ADDRESS} or localhost.")
        elif not secrets.compare_digest(
            self.request.query_arguments.get("token", [b""])[-1], self.settings["token"].encode()
        ):
            self.refuse(403, "The token is wrong. Open the URL that mesh dashboard printed.")

    def refuse(self, status: int, reason: str) -> None:
        self.set_status(status)
        self.finish(reason)

    def write_error(self, status_code: int, **_: Any) -> None:
        self.finish(f"mesh dashboard could not answer: HTTP status {status_code}.")


class _MissingHandler(_GuardedHandler):
    def get(self) -> None:
        self.refuse(404, "There is no such page.")


class _PageHandler(_GuardedHandler):
    def get(self) -> None:
        page = build_page()
        self.set_header("Content-Type", "text/html; charset=utf-8")
        self.set_header("Content-Security-Policy", f"{page.policy}; frame-ancestors 'none'")
        self.finish(page.html)


class _DataHandler(_GuardedHandler):
    def initialize(self, questions: Questions) -> None:
        self._questions = questions

    async def get(self, question: str) -> None:
        try:
            answer = await asyncio.to_thread(lambda: json.dumps(self._answer(question)))
        except (LookupError, HistoryError) as error:
            self.refuse(404, str(error))
        except ValueError as error:
            self.refuse(400, str(error))
        except grpc.RpcError as error:
            self.refuse(502, f"the job did not answer: {error.details()}")
        else:
            self.set_header("Content-Type", "application/json")
            self.finish(answer)

    def _answer(self, question: str) -> object:
        questions, job = self._questions, self._text("job")
        match question:
            case "jobs":
                return questions.jobs()
            case "overview":
                return questions.overview(job)
            case "timeline":
                return questions.timeline(job, self._text("span"))
            case "rank":
                return questions.rank(job, self._number("mesh"), self._number("rank"))
            case "stacks":
                return questions.stacks(job, self._number("mesh"), self._number("rank"))
            case "output":
                limit = min(max(self._number("limit"), 1), _MOST_LINES)
                meshes = [self._number("mesh")] if self._text("mesh") else []
                ranks = parse_ranks(self._text("ranks")) if self._text("ranks") else []
                return questions.output(job, limit, self._text("search"), meshes, ranks)
        raise LookupError(f"there is no question named {question!r}")

    def _text(self, name: str) -> str:
        return self.request.query_arguments.get(name, [b""])[-1].decode(errors="replace")

    def _number(self, name: str) -> int:
        if not (text := self._text(name)).isdecimal():
            raise ValueError(f"{name} must be a number, not {text!r}")
        return int(text)
