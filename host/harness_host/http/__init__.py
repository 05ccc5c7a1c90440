"""The host as an ASGI app: REST, server-sent events and AG-UI. It needs the extra `http`."""

from importlib.util import find_spec

if not (find_spec("starlette") and find_spec("uvicorn")):
    raise ModuleNotFoundError(
        "serving HTTP needs Starlette and uvicorn: pip install 'harness-host[http]'"
    )

from harness_host.http._app import app

__all__ = ["app"]
