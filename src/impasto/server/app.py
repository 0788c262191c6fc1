"""The HTTP application."""

from collections.abc import Sequence

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from impasto.errors import ImpastoError, RequestError
from impasto.server.context import Context
from impasto.server.errors import ApiError, explain
from impasto.server.guard import Guard, error_response
from impasto.server.replies import Failure
from impasto.server.routes import audio, control, images, models, pages, videos
from impasto.version import __version__

MEDIA_ROUTERS = (images.router, videos.router, audio.router)
_ABOUT = "OpenAI's media API. If the server has a key, send it as Authorization: Bearer KEY."


def make_app(server: Context, routers: Sequence[APIRouter], loopback: bool) -> FastAPI:
    app = FastAPI(
        title="Impasto",
        version=__version__,
        description=_ABOUT,
        docs_url=None,  # FastAPI's own pages load from a CDN
        redoc_url=None,
        redirect_slashes=False,
        responses={"default": {"model": Failure, "description": "An error"}},
    )
    app.state.context = server
    for router in (*routers, models.router, control.router, pages.router):
        app.include_router(router)
    app.mount("/playground", StaticFiles(directory=pages.PLAYGROUND))
    for kind in (ImpastoError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, options=server.options, metrics=server.metrics, loopback=loopback)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = RequestError(first["msg"].removeprefix("Input "), str(first["loc"][-1]))
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, "unknown_route", f"{error.detail}; /docs lists the routes")
    return error_response(explain(error))
