"""The static files of the upload page and the console, and the headers that restrict them to their own origin."""

from pathlib import Path

from starlette.responses import Response

PAGE_DIRECTORY = Path(__file__).with_name("page")
SHARED_ASSETS = {f"/{name}": PAGE_DIRECTORY / name for name in ("icon.svg", "theme.css", "shared.js", "viewer.js")}

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data: blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}


def list_assets(directory: Path) -> dict[str, Path]:
    """Return the shared assets, and the scripts and style sheets in `directory`, by URL path."""
    return SHARED_ASSETS | {f"/{file.name}": file for file in directory.iterdir() if file.suffix in (".js", ".css")}


def build_file_response(file: Path) -> Response:
    """Return the response for a page or one of its assets."""
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])
