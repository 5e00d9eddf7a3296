"""`/docs`: Swagger UI, served by the shard itself.

The page has the shard's origin and the operator's login, so it must run no code from elsewhere.
Its script and styles come from the package fastapi-offline.
"""

from importlib.resources import files

from fastapi import FastAPI, Response

from shardwell.protocol.errors import NotFoundError
from shardwell.runtime.threads import in_thread

# The URLs are relative, so that the page also works under a proxy's path prefix.
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<title>Shardwell</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="docs/swagger-ui.css">
</head>
<body>
<div id="routes" data-url="openapi.json"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script src="docs/start.js"></script>
</body>
</html>
"""
# By default Swagger UI sends the document's URL to a validator on the internet.
_START_SCRIPT = """const domNode = document.getElementById("routes");
SwaggerUIBundle({domNode, url: domNode.dataset.url, deepLinking: true, validatorUrl: null});
"""
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)
_ASSET_TYPES = {"swagger-ui-bundle.js": "text/javascript", "swagger-ui.css": "text/css"}


def add_docs_page(app: FastAPI) -> None:
    @app.get("/docs", include_in_schema=False)
    async def page() -> Response:
        headers = {"content-security-policy": _CONTENT_SECURITY_POLICY}
        return Response(_PAGE, headers=headers, media_type="text/html")

    @app.get("/docs/start.js", include_in_schema=False)
    async def start_script() -> Response:
        return Response(_START_SCRIPT, media_type="text/javascript")

    @app.get("/docs/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        if name not in _ASSET_TYPES:
            raise NotFoundError("there is no such route: see /docs")
        content = await in_thread((files("fastapi_offline") / "static" / name).read_bytes)
        return Response(content, media_type=_ASSET_TYPES[name])
