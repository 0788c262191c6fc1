"""The routes for browsers: the playground and /docs."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, HTMLResponse
from fastapi.staticfiles import StaticFiles

from impasto.server.http import openapi

PLAYGROUND = Path(__file__).parents[1] / "playground"

router = APIRouter(include_in_schema=False)


class PlaygroundFiles(StaticFiles):
    """Serves the playground's files with no-cache, so that a browser never mixes the modules of two versions."""

    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers["Cache-Control"] = "no-cache"
        return response


@router.get("/")
async def playground() -> Response:
    return FileResponse(PLAYGROUND / "index.html", headers={"Cache-Control": "no-cache"})


@router.get("/docs")
async def docs(request: Request) -> Response:
    return HTMLResponse(openapi.page(request.app.openapi()))


@router.get("/docs.css")
async def docs_style() -> Response:
    return Response(openapi.STYLE, media_type="text/css")
