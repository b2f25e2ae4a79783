"""Health probes for a process that serves nothing else."""

from collections.abc import Callable

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route


def probe_app(alive: Callable[[], bool], problem: Callable[[], str]) -> Starlette:
    """Only a stuck loop fails /healthz, since a restart does not cure an outage of the store or the bus."""

    def verdict(fault: str) -> JSONResponse:
        return JSONResponse({"status": fault or "ok"}, 503 if fault else 200)

    def stuck() -> str:
        return "" if alive() else "its loop is not turning"

    async def healthz(_: Request) -> JSONResponse:
        return verdict(stuck())

    async def readyz(_: Request) -> JSONResponse:
        # The problem names the store and the bus, and a probe takes no token.
        return verdict(stuck() or ("the store or the bus is failing; see the log" if problem() else ""))

    return Starlette(routes=[Route("/healthz", healthz), Route("/readyz", readyz)])
