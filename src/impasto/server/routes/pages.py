"""The pages for people."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, HTMLResponse

from impasto.server import openapi

PLAYGROUND = Path(__file__).parents[1] / "playground"

router = APIRouter(include_in_schema=False)


@router.get("/")
async def playground() -> Response:
    return FileResponse(PLAYGROUND / "index.html", headers={"Cache-Control": "no-cache"})


@router.get("/docs")
async def docs(request: Request) -> Response:
    return HTMLResponse(openapi.page(request.app.openapi()))


@router.get("/docs.css")
async def docs_style() -> Response:
    return Response(openapi.STYLE, media_type="text/css")
