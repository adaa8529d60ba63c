"""The dashboard's secret: on the real scheduler's routes, in links, and in what a run is planned with."""

import asyncio
import re

import dask
import pytest
from tornado.httpclient import AsyncHTTPClient, HTTPClientError
from tornado.websocket import websocket_connect

from ibstack.core.run.dashboard_link import with_secret
from ibstack.core.run.files import RunState
from ibstack.core.settings.spec import Spec
from ibstack.host.runs.dashboard import configured_link
from ibstack.host.settings import layers
from ibstack.runtime.dask_internals.dashboard_links import dashboard_link
from ibstack.runtime.scheduler.server import RunScheduler
from tests.pure.simulation import plan


def test_every_route_and_websocket_needs_the_secret():
    async def main():
        async with RunScheduler(
            "s3cret", dashboard=True, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as scheduler:
            root = f"127.0.0.1:{scheduler.http_server.port}"

            def fetch(path, **options):
                return AsyncHTTPClient().fetch(f"http://{root}{path}", raise_error=False, **options)

            pages = ["/status", "/json/identity.json", "/info/main/workers.html", "/individual-plots.json", "/health"]
            pages += ["/statics/css/base.css", "/static/js/bokeh.min.js"]
            assert {(await fetch(f"/s3cret{path}")).code for path in pages} == {200}
            near_misses = ["/", "//s3cret/status", "/s3cre/status", "/s3crets/status", "/health/../status", "/%C3%A9"]
            paths = [*pages, *near_misses, "/metrics", "/sitemap.json", "/proxy/1/a/b", "/status/ws"]
            assert {path for path in paths if (await fetch(path)).code != 403} == {"/health"}
            assert (await fetch("/json/identity.json", method="POST", body="")).code == 403
            for path in ("/s3cret", "/s3cret/", "/s3cret/status?a=b"):
                assert b"Dask Diagnostic UI" in (await fetch(path)).body
            with pytest.raises(HTTPClientError, match="403"):
                await websocket_connect(f"ws://{root}/eventstream")
            (await websocket_connect(f"ws://{root}/s3cret/eventstream")).close()

    asyncio.run(main())


@pytest.mark.parametrize(
    ("link", "wanted"),
    [
        ("http://n1:8787/status", "http://n1:8787/S/status"),
        ("http://login", "http://login/S/status"),
        ("/user/a/proxy/8787/status", "/user/a/proxy/8787/S/status"),
        ("proxy/10.0.0.1:8787/workers?x=1", "proxy/10.0.0.1:8787/S/workers?x=1"),
        ("https://hub.example/proxy/8787/", "https://hub.example/proxy/8787/S/status"),
    ],
)
def test_the_secret_follows_the_proxys_own_path(link, wanted):
    assert with_secret(link, "S") == wanted


def test_the_template_is_read_from_dasks_files_with_no_dask(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (folder := tmp_path / ".config/dask").mkdir(parents=True)
    (folder / "a.yaml").write_text("distributed:\n  dashboard:\n    link: '{HUB}proxy/{host}:{port}/status'\n")
    (folder / "z.yaml").write_text("# all comments\n")
    state = RunState("tls://10.0.0.1:1", ("10.0.0.1", 2), "n1", "", ("0.0.0.0", 8787), 0, dashboard_secret="S")
    assert configured_link(Spec(), state) == ""
    monkeypatch.setenv("HUB", "/user/a/")
    assert configured_link(Spec(), state) == "/user/a/proxy/10.0.0.1:8787/S/status"


def test_a_clients_link_is_plain_where_jupyters_variables_are_missing(monkeypatch):
    state = RunState("tls://10.0.0.1:1", ("10.0.0.1", 2), "n1", "", ("0.0.0.0", 8787), 0, dashboard_secret="S")
    with dask.config.set({"distributed.dashboard.link": "{HUB}proxy/{port}/status"}):
        assert dashboard_link(state) == "http://10.0.0.1:8787/S/status"
        monkeypatch.setenv("HUB", "/user/a/")
        assert dashboard_link(state) == "/user/a/proxy/8787/S/status"


@pytest.mark.parametrize(
    ("given", "address", "is_secret", "warnings"),
    [
        ({}, ":8787", True, []),
        ({"dashboard": ":9000"}, ":9000", True, []),
        ({"dashboard": "127.0.0.1:8787", "dashboard_secret": False}, "127.0.0.1:8787", False, ["the scheduler's node"]),
        ({"dashboard_secret": False}, ":8787", False, ["the cluster"]),
        ({"dashboard": "off", "dashboard_secret": False}, "off", False, []),
    ],
)
def test_the_secret_stays_until_it_is_switched_off_and_then_a_note_says_who_gets_in(
    given, address, is_secret, warnings
):
    submission = plan(layers.check(given, "test"))
    assert (submission.record.spec.dashboard, submission.record.spec.dashboard_secret) == (address, is_secret)
    assert re.findall(r"dashboard at \S+ is open to every user of ([^.]+)", " ".join(submission.notes)) == warnings
