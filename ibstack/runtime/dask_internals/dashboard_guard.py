"""Stands before the scheduler's HTTP routes and websockets, and lets in only paths that start with the run's secret."""

import hmac
from typing import Any

from distributed.scheduler import DEFAULT_EXTENSIONS
from tornado import web
from tornado.httputil import HTTPMessageDelegate, HTTPServerRequest
from tornado.routing import Router


class _Refusal(web.RequestHandler):
    def prepare(self) -> None:
        self.set_status(403)
        self.set_header("Content-Type", "text/plain")
        self.finish("This dashboard opens only by its run's own link. `ibstack dashboard` prints it.\n")


def guarded_scheduler_options(secret: str) -> dict[str, Any]:
    """For a stock Scheduler. An extension is made before its loop has run, so no request can come in unguarded."""

    def guard(scheduler: Any) -> DashboardGuard:
        scheduler.http_server.request_callback = made = DashboardGuard(scheduler.http_application, secret)
        return made

    return {"extensions": DEFAULT_EXTENSIONS | {"dashboard-guard": guard}}


class DashboardGuard(Router):
    """To Dask it is a proxy that strips a prefix, behind which the dashboard's relative links work."""

    def __init__(self, dashboard: web.Application, secret: str):
        self._dashboard, self._secret = dashboard, secret
        # Relative, since a proxy may have a prefix of its own.
        fronts = [(f"/{secret}/", {"url": "status"}), (f"/{secret}", {"url": f"{secret}/status"})]
        self._entrance = web.Application([(path, web.RedirectHandler, target) for path, target in fronts])
        # A stranger must not be able to fill the log.
        self._refusal = web.Application([(".*", _Refusal)], log_function=lambda _: None)

    def find_handler(self, request: HTTPServerRequest, **options: Any) -> HTTPMessageDelegate | None:
        if request.path == "/health":
            return self._dashboard.find_handler(request, **options)
        first, _, rest = request.path.removeprefix("/").partition("/")
        if not hmac.compare_digest(first.encode(), self._secret.encode()):
            return self._refusal.find_handler(request, **options)
        if not rest:
            return self._entrance.find_handler(request, **options)
        request.path = f"/{rest}"
        request.uri = f"{request.path}?{request.query}" if request.query else request.path
        return self._dashboard.find_handler(request, **options)
