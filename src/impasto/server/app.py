"""The FastAPI application: its routes, error handlers and middleware."""

from collections.abc import Sequence

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from impasto.errors import ImpastoError, RequestError
from impasto.server.errors import ApiError, UnavailableError, explain
from impasto.server.http.context import Context, context
from impasto.server.http.guard import Guard, error_response
from impasto.server.http.metrics import MODEL_LABEL
from impasto.server.http.root_path import StripRootPath, is_under
from impasto.server.openai.replies import Failure
from impasto.server.routes import admin, audio, chat, control, graph, image_jobs, images, models, pages, videos
from impasto.version import __version__

TASK_ROUTERS = (
    ("image", images.router),
    ("image", image_jobs.router),
    ("video", videos.router),
    ("audio", audio.generate_router),
    ("lora", admin.router),
    ("chat", chat.router),
    ("speech", audio.speech_router),
    ("transcribe", audio.transcriptions_router),
    ("voice", audio.voices_router),
    ("graph", graph.router),
)
_ABOUT = "OpenAI's media API. If the server has a key, send it as Authorization: Bearer KEY."


def make_app(server: Context, loopback: bool) -> FastAPI:
    """Build the application, with the routes of every task that one of the server's models may serve."""
    routers = tuple(router for task, router in TASK_ROUTERS if any(task in model.tasks for model in server.models))
    root_path = server.options.root_path
    app = FastAPI(
        title="Impasto",
        version=__version__,
        description=_ABOUT,
        docs_url=None,  # FastAPI's own pages load from a CDN
        redoc_url=None,
        redirect_slashes=False,
        servers=[{"url": root_path}] if root_path else None,
        responses={"default": {"model": Failure, "description": "An error"}},
    )
    app.state.context = server
    routes = [route for router in routers for route in router.routes if isinstance(route, APIRoute)]
    app.state.post_routes = [route.path for route in routes if "POST" in (route.methods or ())]
    for router in (routers := (*routers, models.router, control.router, pages.router)):
        app.include_router(router)
    app.mount("/playground", pages.PlaygroundFiles(directory=pages.PLAYGROUND))
    for kind in (ImpastoError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _handle_error)
    app.add_middleware(Guard, server.options, server.keys, server.metrics, server.jobs.uploads, loopback)
    if origins := server.options.allowed_origins:  # around the guard: a preflight has no key, and errors are readable
        every = ["*"]
        app.add_middleware(CORSMiddleware, origins, allow_methods=every, allow_headers=every, expose_headers=every)
    if root_path:
        _check_root_path(root_path, routers)
        app.add_middleware(StripRootPath, root_path)
    return app


def _check_root_path(root_path: str, routers: Sequence[APIRouter]) -> None:
    """Refuse a prefix that the server's own paths start with, as it could not tell whether a proxy has removed it."""
    paths = [route.path for router in routers for route in router.routes if isinstance(route, APIRoute)]
    if is_under(root_path, "/playground") or any(is_under(path, root_path) for path in [*paths, "/openapi.json"]):
        raise RequestError("is the start of one of the server's own paths; choose another", "root_path")


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = RequestError(first["msg"].removeprefix("Input "), str(first["loc"][-1]))
    elif isinstance(error, UnavailableError):
        error = UnavailableError(error.code, request.scope.get(MODEL_LABEL))
    elif isinstance(error, HTTPException):
        served = f"this server has POST {', '.join(request.app.state.post_routes)}, and " * (error.status_code == 404)
        docs = f"{context(request).options.root_path}/docs"
        error = ApiError(error.status_code, "unknown_route", f"{error.detail}; {served}{docs} lists the routes")
    return error_response(explain(error))
