"""The web application: static files, JSON routes and the same-origin check."""

import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from threading import Lock
from typing import Annotated, Literal

from fastapi import APIRouter, Body, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from hdlflow.annotation.export import ExportResult
from hdlflow.annotation.session import ReviewSession
from hdlflow.annotation.suggestions import JsonObject, SuggestionService
from hdlflow.errors import InputError

_MAX_REQUEST_MEGABYTES = 8
_LOOPBACK_HOST_PATTERN = re.compile(r"(?:127\.0\.0\.1|localhost)(?::[0-9]+)?")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

Decision = Literal["accepted", "rejected"] | None
# Fields of a JSON request body.
LabelsField = Annotated[list[str], Body(embed=True, max_length=1000)]
TextField = Annotated[str, Body()]


def create_app(metadata: JsonObject, service: SuggestionService, *routers: APIRouter) -> FastAPI:
    """Create the application with the routes for pasted text, and `routers` under /api.

    `metadata` describes the model and the data in the page's header.
    """
    app = FastAPI(openapi_url=None)
    app.middleware("http")(_check_request)
    for error_type in (InputError, OSError, RequestValidationError):
        app.exception_handler(error_type)(_handle_error)

    @app.get("/api/about")
    def get_metadata() -> JsonObject:
        return metadata

    @app.post("/api/text")
    def suggest_labels(title: TextField = "", abstract: TextField = "") -> JsonObject:
        return service.build_view(service.suggest_labels(title, abstract), set(), {})

    @app.post("/api/text/evidence")
    def explain_labels(
        labels: LabelsField, title: TextField = "", abstract: TextField = ""
    ) -> JsonObject:
        return service.explain_labels(service.suggest_labels(title, abstract), labels)

    for router in routers:
        app.include_router(router, prefix="/api")
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app


def create_session_router(session: ReviewSession, export: Callable[[], ExportResult]) -> APIRouter:
    """Create the routes for the documents of `session`. Calls to `export` are serialized."""
    router, export_lock = APIRouter(), Lock()
    router.get("/queue")(session.get_queue)
    router.get("/audit")(session.get_findings)
    router.get("/finished")(session.get_finished_keys)
    router.get("/documents/{key}")(session.build_view)

    @router.post("/documents/{key}/evidence")
    def explain_labels(key: str, labels: LabelsField) -> JsonObject:
        return session.service.explain_labels(session.get_entry(key)[1], labels)

    @router.get("/documents/{key}/search")
    def search_nodes(key: str, query: str) -> list[JsonObject]:
        return session.service.search_nodes(session.get_entry(key)[1], query)

    @router.post("/documents/{key}/decision")
    def apply_decision(
        key: str, labels: LabelsField, decision: Annotated[Decision, Body()] = None
    ) -> JsonObject:
        return session.apply_decision(key, labels, decision)

    @router.post("/documents/{key}/restore")
    def restore_decisions(key: str, decisions: dict[str, Decision]) -> JsonObject:
        return session.record_decisions(key, decisions)

    @router.post("/documents/{key}/finished")
    def set_finished(key: str, finished: Annotated[bool, Body(embed=True)]) -> list[str]:
        return session.set_finished(key, finished)

    @router.post("/export")
    def export_decisions() -> JsonObject:
        with export_lock:
            return {"message": str(export())}

    return router


async def _check_request(
    request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    """Reject cross-origin and oversized requests, and add the security headers.

    A page on another site can send requests to a loopback address, also under its own host name
    (DNS rebinding). The Host, Origin and Sec-Fetch-Site headers identify such requests.
    """
    headers = request.headers
    host = headers.get("host", "")
    if (
        not _LOOPBACK_HOST_PATTERN.fullmatch(host)
        or headers.get("origin", f"http://{host}") != f"http://{host}"
        or headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    ):
        response = _build_error("Cross-origin request refused. Enter the page's URL directly.", 403)
    elif int(headers.get("content-length", 0)) > _MAX_REQUEST_MEGABYTES * 10**6:
        response = _build_error(f"The request exceeds {_MAX_REQUEST_MEGABYTES} MB.", 413)
    else:
        response = await call_next(request)
    response.headers.update(_SECURITY_HEADERS)
    return response


def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        detail = error.errors()[0]
        return _build_error(f"{detail['loc'][-1]}: {detail['msg']}", 400)
    return _build_error(str(error), 400)


def _build_error(message: str, status_code: int) -> Response:
    # A message may quote input with lone surrogates, which UTF-8 cannot encode.
    return JSONResponse({"message": message.encode(errors="replace").decode()}, status_code)
