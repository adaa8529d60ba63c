"""The dashboard in headless Chromium: by its link, through Jupyter's proxy, and through the tunnel."""

import json
import os
import pty
import re
import signal

import pytest
from PIL import Image

from tests.lab import accounts, environments, faults
from tests.lab.cluster import eventually, running_cluster
from tests.lab.ssh import ssh_server

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
SQUATTER = "import socket, time; held = socket.create_server(('127.0.0.1', {})); time.sleep(900)"


@pytest.fixture
def lab(image):
    accounts.require("slurmctld", "chromium", "sshd")
    with running_cluster(image) as cluster:
        yield cluster


def squat(session, port):
    """Takes a port, and never answers."""
    session.start("/usr/bin/python3", "-c", SQUATTER.format(port))
    eventually(lambda: f":{port}" in session.run("ss", "-ltn").stdout)


def chromium(session, *words):
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--no-first-run", *QUIET]
    return ["chromium", *options, f"--user-data-dir={session.folder}/chromium", *words]


def coloured_pixels(session, link, meanwhile=lambda: None):
    """Below the menu, only plots that have had data from the scheduler have any colour."""
    # Chromium takes its picture once a page has loaded, before the plots have data. The image delays that.
    page = session.write(
        "frame.html", f'<iframe src="{link}" width="1360" height="740"></iframe><img src="http://127.0.0.1:9999/">'
    )
    shot = session.folder / "status.png"
    options = ["--window-size=1400,900", "--timeout=30000", f"--screenshot={shot}", page.as_uri()]
    browser = session.start(*chromium(session, *options))
    meanwhile()
    browser.communicate(timeout=120)
    picture = Image.open(shot).convert("RGB")
    if keep := os.environ.get("IBSTACK_TEST_SCREENSHOT"):
        picture.save(keep)
    colours = picture.crop((0, 100, *picture.size)).getcolors(2**24)
    return sum(count for count, colour in colours if max(colour) - min(colour) > 60)


def test_plots_draw_and_update_for_the_owner_and_a_stranger_is_refused(lab):
    alice, bob = lab.session(), lab.session(accounts.BOB)
    alice.submit("--workers", "4")
    squat(alice, 9999)
    route = json.loads(alice.ibstack("dashboard", "--json").stdout)
    idle = coloured_pixels(alice, route["url"])

    def compute_once_the_page_is_open():
        alice.client("""
            def is_watched(dask_scheduler):
                return any(context.sessions for context in dask_scheduler.http_application.applications[0]._applications.values())
            time.sleep(10)
            assert client.run_on_scheduler(is_watched)
            answer(len(client.gather(client.map(lambda n: time.sleep(0.1), range(200)))))
        """)

    assert coloured_pixels(alice, route["url"], compute_once_the_page_is_open) > idle + 20000 > 20000
    refused = bob.run(*chromium(bob, "--dump-dom", f"http://{route['host']}:{route['port']}/status")).stdout
    assert "opens only by its run's own link" in refused


def test_through_jupyters_proxy_and_dask_labextension(lab):
    prefix, alice = environments.consumers(), lab.session()
    factory = {"module": "ibstack", "class": "SLURMCluster", "args": [], "kwargs": {"cores": 2, "memory": "2GB"}}
    link = "http://127.0.0.1:8888/hub/proxy/{port}/status"
    alice.write(
        "dask/a.yaml", json.dumps({"labextension": {"factory": factory}, "distributed": {"dashboard": {"link": link}}})
    )
    options = ["--no-browser", "--ip=127.0.0.1", "--ServerApp.base_url=/hub/", "--IdentityProvider.token=''"]
    options += ["--ServerApp.disable_check_xsrf=True"]
    server = alice.start(
        prefix / "bin/jupyter-server", *options, env={"DASK_CONFIG": alice.folder / "dask", "HOME": alice.folder}
    )
    eventually(lambda: ":8888" in alice.run("ss", "-ltn").stdout)

    def ask(method, path, body=None):
        code = "import sys, urllib.request as web; _, method, url, body = sys.argv; "
        code += "print(web.urlopen(web.Request(url, body.encode() or None, method=method)).read().decode())"
        url = f"http://127.0.0.1:8888/hub/dask/{path}"
        answer = alice.run("/usr/bin/python3", "-c", code, method, url, json.dumps(body) if body else "").stdout
        return json.loads(answer.strip() or "0")

    model = ask("PUT", "clusters")
    ask("PATCH", f"clusters/{model['id']}", {"workers": 2})
    eventually(lambda: ask("GET", f"clusters/{model['id']}")["workers"] == 2)
    assert ask("PATCH", f"clusters/{model['id']}", {"adapt": {"minimum": 2, "maximum": 4}})["adapt"]["maximum"] == 4
    checked = ask("GET", "dashboard-check/" + model["dashboard_link"].replace(":", "%3A").replace("/", "%2F"))
    assert checked["isActive"] and checked["plots"]
    squat(alice, 9999)
    assert coloured_pixels(alice, model["dashboard_link"]) > 1000
    ask("DELETE", f"clusters/{model['id']}")
    assert lab.jobs() == []
    os.killpg(server.pid, signal.SIGKILL)


def test_a_dashboard_on_loopback_opens_through_the_tunnel(lab):
    alice = lab.session()
    alice.submit("--workers", "4", "--set", "scheduler.options=-wn1", "--dashboard", "8787", "--dashboard-secret")
    with ssh_server(alice, "n1"):
        squat(alice, 8787)
        squat(alice, 9999)
        screen, terminal = pty.openpty()
        tunnel = alice.start("ibstack", "dashboard", stdout=terminal)
        with open(screen) as lines:
            root, port = re.search(r"(http://localhost:(\d+)/\w+)/status", lines.readline()).groups()
            assert port != "8787"
            eventually(lambda: f":{port}" in alice.run("ss", "-ltn").stdout)
            computation = faults.Computation(alice, 200)
            assert coloured_pixels(alice, f"{root}/status") > 5000
            workers = alice.run(*chromium(alice, "--dump-dom", f"{root}/info/main/workers.html")).stdout
            os.killpg(tunnel.pid, signal.SIGKILL)
        os.close(terminal)
    computation.assert_right()
    assert set(re.findall(r">\s*(0\.0-\d)\s*<", workers)) == {"0.0-0", "0.0-1", "0.0-2", "0.0-3"}
