"""The dashboard's secret: on the real scheduler's routes, in links, and in what a run is planned with."""

import asyncio
from dataclasses import replace
from pathlib import Path

import pytest
from tornado.httpclient import AsyncHTTPClient, HTTPClientError
from tornado.websocket import websocket_connect

from ibstack.core.errors import InputError
from ibstack.core.manifest import Manifest
from ibstack.core.planning.image_fit import check_image
from ibstack.core.planning.submission import Origin, plan_submission
from ibstack.core.run.dashboard_link import with_secret
from ibstack.core.run.files import RUN_FORMAT, RunState
from ibstack.core.settings.spec import KEYS, Spec
from ibstack.core.slurm.site import Site
from ibstack.host.runs.dashboard import configured_link
from ibstack.host.settings import layers
from ibstack.runtime.scheduler.server import RunScheduler

RELEASED = Manifest(run_formats=(RUN_FORMAT,))
CURRENT = replace(RELEASED, setting_keys=tuple(KEYS))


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


@pytest.mark.parametrize(
    ("given", "manifest", "address", "is_secret", "warning"),
    [
        ({}, CURRENT, ":8787", True, ""),
        ({}, RELEASED, "127.0.0.1:8787", False, ""),
        ({"dashboard": "127.0.0.1:8787"}, CURRENT, "127.0.0.1:8787", False, "every user of the scheduler's node"),
        ({"dashboard": ":9000"}, RELEASED, ":9000", False, "every user of the cluster"),
        ({"dashboard": ":9000", "dashboard_secret": True}, CURRENT, ":9000", True, ""),
        ({"dashboard_secret": True}, CURRENT, ":8787", True, ""),
        ({"dashboard": "off"}, RELEASED, "off", False, ""),
    ],
)
def test_only_a_runtime_that_enforces_the_secret_leaves_loopback(given, manifest, address, is_secret, warning):
    spec = layers.check(given, "test")
    check_image(spec, Site(), manifest)
    plan = plan_submission(spec, Site(), manifest, Origin(Path("/runs/x"), "token", "user", 0, "/", "image", ()))
    assert (plan.record.spec.dashboard, bool(plan.record.spec.dashboard_secret)) == (address, is_secret)
    assert [warning in note for note in plan.notes if "dashboard" in note] == [True] * bool(warning)


@pytest.mark.parametrize("given", [{"dashboard": ":9000", "dashboard_secret": True}, {"workers": 0}])
def test_an_older_image_is_refused_what_it_would_get_wrong(given):
    with pytest.raises(InputError, match="older ibstack"):
        check_image(layers.check(given, "test"), Site(), RELEASED)
