"""The dashboard, from another node and another account. tests/loopback has status and logs."""

import json
import re

import pytest

from tests.lab.accounts import BOB
from tests.lab.faults import nodes

pytestmark = pytest.mark.slow

FETCH = "import sys, urllib.request as web; print(web.urlopen(sys.argv[1], timeout=20).read().decode())"


def test_the_dashboard_opens_only_for_the_runs_own_link(alice, lab):
    alice.submit(*nodes(1))
    assert re.search(r"(?m)^n\d +198\.19\.0\.\d +1 +0 +.*TCP on ib0", alice.ibstack("status").stdout)
    route = json.loads(alice.ibstack("dashboard", "--json").stdout)
    assert (route["tunnel"], f"Dashboard: {route['url']}" in alice.ibstack("dashboard").stdout) == ([], True)
    assert "Dask Diagnostic UI" in alice.run("/usr/bin/python3", "-c", FETCH, route["url"]).stdout
    secret = route["url"].split("/")[3]
    assert alice.client("answer(client.dashboard_link)").endswith(f":{route['port']}/{secret}/status")
    stranger, root = lab.session(BOB), f"http://{route['host']}:{route['port']}"
    assert "Error 403" in stranger.run("/usr/bin/python3", "-c", FETCH, f"{root}/status", check=False).stderr
    assert stranger.run("/usr/bin/python3", "-c", FETCH, f"{root}/health").stdout == "ok\n"
    assert secret not in alice.ibstack("status", "--json").stdout + alice.ibstack("logs").stdout
