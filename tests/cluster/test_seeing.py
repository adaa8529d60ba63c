"""status, logs and dashboard."""

import json
import re

from tests.lab import faults
from tests.lab.accounts import BOB
from tests.lab.cluster import eventually
from tests.lab.faults import nodes

FETCH = "import sys, urllib.request as web; print(web.urlopen(sys.argv[1], timeout=20).read().decode())"


def test_status_logs_and_dashboard_of_a_live_run(alice, lab):
    alice.ibstack("submit", *nodes(2), "--name", "seen", "--time", "30m")
    watching = alice.start("ibstack", "status", "--watch", "--json")
    following = alice.start("ibstack", "logs", "--follow", "--role", "workers", "--errors")
    host = faults.wait_for_workers(alice, 2)["nodes"][0]["host"]

    shown = alice.ibstack("status").stdout
    assert re.search(r"(?m)^Workers +2 of 2$", shown)
    assert re.search(r"(?m)^Time left +(2[6-9]|30)m", shown)
    assert re.search(rf"(?m)^{host} +198\.19\.0\.\d +1 +0 +.*TCP on ib0", shown)
    assert re.search(r"(?m)^seen +running +2/2 ", alice.ibstack("status", "--all").stdout)

    alice.client("""
        client.run(print, "plain words")
        client.run(print, "ValueError: bad words")
        client.run(print, "UCX  ERROR madvise(DONTFORK, addr=0x7f00, size=4096) failed: Cannot allocate memory")
        answer(0)
    """)
    assert following.stdout.readline().endswith("| ValueError: bad words\n")
    eventually(lambda: faults.read_state(alice)["clients"] == 0)

    def sources(*options):
        return {line.partition("|")[0] for line in alice.ibstack("logs", *options).stdout.splitlines()}

    assert sources() == {"scheduler", "workers-0-0", "workers-0-1"}
    assert sources("--role", "scheduler") == {"scheduler"}
    (source,) = sources("--node", host)
    assert f"{source}| plain words" in alice.ibstack("logs", "--node", host).stdout

    route = json.loads(alice.ibstack("dashboard", "--json").stdout)
    assert (route["tunnel"], f"Dashboard: {route['url']}" in alice.ibstack("dashboard").stdout) == ([], True)
    assert "Dask Diagnostic UI" in alice.run("/usr/bin/python3", "-c", FETCH, route["url"]).stdout
    secret = route["url"].split("/")[3]
    assert alice.client("answer(client.dashboard_link)").endswith(f":{route['port']}/{secret}/status")
    stranger, root = lab.session(BOB), f"http://{route['host']}:{route['port']}"
    assert "Error 403" in stranger.run("/usr/bin/python3", "-c", FETCH, f"{root}/status", check=False).stderr
    assert stranger.run("/usr/bin/python3", "-c", FETCH, f"{root}/health").stdout == "ok\n"
    assert secret not in alice.ibstack("status", "--json").stdout + alice.ibstack("logs").stdout

    alice.ibstack("stop")
    states = [json.loads(line)["state"] for line in watching.communicate(timeout=60)[0].splitlines()]
    assert ("running" in states, states[-1]) == (True, "stopped")
    rest = following.stdout.read()
    assert following.communicate(timeout=60)[1] == ""
    assert "vm.max_map_count" in rest
    assert "plain words" not in rest
