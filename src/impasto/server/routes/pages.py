"""The routes for browsers: the playground and /docs."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from impasto.server.errors import ApiError
from impasto.server.http import openapi
from impasto.server.http.context import context
from impasto.server.http.sign_in import SIGN_OUT, require_nobody, under_root_path
from impasto.server.keys import caller
from impasto.server.routes.models import list_models

PLAYGROUND = Path(__file__).parents[1] / "playground"
_INDEX = (PLAYGROUND / "index.html").read_text(encoding="utf-8")
_NO_STORE = {"Cache-Control": "no-store"}

router = APIRouter(include_in_schema=False)


class PlaygroundFiles(StaticFiles):
    """Serves the playground's files with no-cache, so that a browser never mixes the modules of two versions."""

    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers["Cache-Control"] = "no-cache"
        return response


@router.get("/")
async def playground(request: Request) -> Response:
    page = under_root_path(_INDEX, context(request).options.root_path)
    return HTMLResponse(page, headers={"Cache-Control": "no-cache"})


@router.get("/playground/session")
async def session(request: Request) -> Response:
    """Who is signed in, and a digest of the cards. The page polls this, as polls of /v1/models would fill the log."""
    server, holder, digest = context(request), caller(request), None
    with suppress(ApiError):  # a lone model has no card until it has loaded
        digest = hashlib.sha256(json.dumps(await list_models(request), default=str).encode()).hexdigest()
    body = {"name": holder.name, "admin": holder.is_admin, "needs_key": server.options.needs_key}
    return JSONResponse(body | {"started_at": server.started_at, "cards": digest}, headers=_NO_STORE)


@router.get(SIGN_OUT)
async def sign_out(request: Request) -> Response:
    require_nobody(request.headers)
    return Response(status_code=204, headers=_NO_STORE)


@router.get("/docs")
async def docs(request: Request) -> Response:
    return HTMLResponse(openapi.page(request.app.openapi()))


@router.get("/docs.css")
async def docs_style() -> Response:
    return Response(openapi.STYLE, media_type="text/css")
