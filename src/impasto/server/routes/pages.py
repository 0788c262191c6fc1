"""The routes for browsers: the playground and /docs."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

from impasto.server.http import openapi
from impasto.server.http.context import context

PLAYGROUND = Path(__file__).parents[1] / "playground"
_INDEX = (PLAYGROUND / "index.html").read_text(encoding="utf-8")

router = APIRouter(include_in_schema=False)


class PlaygroundFiles(StaticFiles):
    """Serves the playground's files with no-cache, so that a browser never mixes the modules of two versions."""

    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers["Cache-Control"] = "no-cache"
        return response


@router.get("/")
async def playground(request: Request) -> Response:
    # Relative links would be wrong at the root path itself, with no slash after it.
    page = _INDEX.replace('="/', f'="{context(request).options.root_path}/')
    return HTMLResponse(page, headers={"Cache-Control": "no-cache"})


@router.get("/docs")
async def docs(request: Request) -> Response:
    return HTMLResponse(openapi.page(request.app.openapi()))


@router.get("/docs.css")
async def docs_style() -> Response:
    return Response(openapi.STYLE, media_type="text/css")
