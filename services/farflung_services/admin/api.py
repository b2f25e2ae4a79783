"""The admin service. It holds no state of its own, so replicas can run side by side."""

from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel

from farflung.schema.errors import ConflictError, FarflungError, NotFoundError, UsageError
from farflung_services.admin.access import AccessTokens, Gate
from farflung_services.admin.actions import Operator
from farflung_services.admin.routes import changing_routes, reading_routes
from farflung_services.status.metrics import render_metrics
from farflung_services.status.models import BusState
from farflung_services.status.observer import Observer
from farflung_services.status.view import build_status

_PAGES = Path(__file__).parent / "dashboard"
_STATUS_CODES = ((UsageError, 422), (NotFoundError, 404), (ConflictError, 409))
_BEARER = [Depends(HTTPBearer(auto_error=False))]  # for the specification; the gate does the checking


class Readiness(BaseModel):
    store: Literal["ok", "unreachable"]
    redis: BusState


def create_app(observer: Observer, tokens: AccessTokens) -> FastAPI:
    app = FastAPI(
        title="Farflung admin API",
        version=version("farflung"),
        description="Send `Authorization: Bearer TOKEN`. A change is in the store before it is acknowledged.",
        docs_url=None,  # FastAPI's own pages load from a CDN
        redoc_url=None,
        redirect_slashes=False,
    )
    app.add_middleware(Gate, tokens=tokens)
    app.include_router(reading_routes(observer, tokens), dependencies=_BEARER)
    app.include_router(changing_routes(Operator(observer, "admin service")), dependencies=_BEARER)
    _add_errors(app)
    _add_monitoring(app, observer)
    _add_pages(app)
    return app


def _add_errors(app: FastAPI) -> None:
    @app.exception_handler(FarflungError)
    async def expected(_: Request, error: FarflungError) -> Response:
        return _problem(next((code for kind, code in _STATUS_CODES if isinstance(error, kind)), 503), str(error))

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        """FastAPI's own reply echoes the input, and fails on a NaN."""
        return _problem(422, "; ".join(map(_in_words, error.errors()[:5])))


def _in_words(fault: dict[str, Any]) -> str:
    if isinstance(ours := fault.get("ctx", {}).get("error"), UsageError):
        return str(ours)
    field = ".".join(str(part) for part in fault["loc"][1:]) or "the body"
    known = {"missing": f"{field} is missing", "extra_forbidden": f"{field} is unknown"}
    known["json_invalid"] = "the body is not JSON"
    return known.get(fault["type"]) or f"{field} is wrong: {fault['msg'].replace('Input should', 'it must')}"


def _problem(code: int, detail: str) -> Response:
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, code)  # JSON can carry a lone surrogate


def _add_monitoring(app: FastAPI, observer: Observer) -> None:
    @app.get(
        "/metrics",
        tags=["monitor"],
        dependencies=_BEARER,
        response_class=PlainTextResponse,
        responses={401: {"description": "No valid token.", "content": {"application/json": {}}}},
    )
    def metrics() -> Response:
        """Prometheus metrics. With the store down they hold `farflung_store_up 0` alone."""
        try:
            status = build_status(observer.observe())
        except FarflungError:
            status = None
        return Response(render_metrics(status), media_type=CONTENT_TYPE_LATEST)

    @app.get("/healthz", tags=["monitor"])
    async def healthz() -> dict[str, str]:
        """200 while the process serves, whatever becomes of the store and Redis."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["monitor"], responses={503: {"model": Readiness, "description": "One does not answer."}})
    def readyz(response: Response) -> Readiness:
        """Whether the store and Redis answer."""
        store: Literal["ok", "unreachable"] = "ok"
        try:
            observer.ledger.control()
        except FarflungError:
            store = "unreachable"
        heard = observer.listen()
        response.status_code = 503 if store != "ok" or (heard.state == "unreachable" and not heard.audible) else 200
        return Readiness(store=store, redis=heard.state)


def _add_pages(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def dashboard() -> Response:
        return FileResponse(_PAGES / "index.html")

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return FileResponse(_PAGES / "docs.html")

    app.mount("/assets", StaticFiles(directory=_PAGES / "assets"))
