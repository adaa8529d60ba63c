"""Who may connect, which way data takes, and what doctor and verify say where there is no RDMA device."""

import json

import pytest

pytestmark = pytest.mark.slow

THREE_ON_TWO_NODES = ("--workers", "3", "--workers-per-node", "2", "--exclusive")


@pytest.mark.parametrize("protocol", ["tls-ucx", "tls"])
def test_another_account_is_refused_on_every_port(alice, bob, lab, protocol):
    status = alice.submit("--workers", "1", "--protocol", protocol, "--exclusive")
    nanny = alice.start(
        "ibstack", "exec", "--", "dask", "worker", status["address"], "--interface", "ib0", "--no-dashboard"
    )
    addresses = alice.client("""
        import numpy
        client.wait_for_workers(2, timeout=90)
        client.scatter(numpy.ones(10**6), direct=True, broadcast=True)
        workers = client.scheduler_info()["workers"]
        answer([client.scheduler.address, *workers, *(w["nanny"] for w in workers.values() if "://" in w["nanny"])])
    """)
    control = json.loads(alice.run("cat", f"{status['directory']}/state.json").stdout)["control"]
    addresses.append("tls://{}:{}".format(*control))
    assert len(addresses) == 5
    assert "Permission denied" in bob.run("cat", f"{status['directory']}/tls.pem", check=False).stderr

    proof = alice.folder / "deserialised"
    bob.write(
        "visit.py",
        f"""
        import asyncio, os, ssl
        from distributed import Security
        from distributed.comm import connect
        from distributed.protocol.serialize import ToPickle

        class Marker:
            def __reduce__(self):
                return os.mkdir, ({str(proof)!r},)

        async def visit(address, context):
            try:
                comm = await connect(address, timeout=2, ssl_context=context)
                await comm.write(dict(op="echo", data=ToPickle(Marker())))
                return await comm.read()
            except OSError:
                return "refused"

        own, none = Security.temporary().get_connection_args("client")["ssl_context"], ssl.create_default_context()
        for context in (own, none):
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        for address in {addresses}:
            plain = "tcp://" + address.partition("://")[2]
            print(*(asyncio.run(visit(*attempt)) for attempt in [(address, own), (address, none), (plain, None)]))
        """,
    )
    assert bob.run("apptainer", "exec", lab.image, "python", "visit.py").stdout.split() == ["refused"] * 15
    assert not proof.exists()
    assert alice.client("answer(client.submit(abs, -1).result())") == 1
    alice.ibstack("stop")
    nanny.communicate(timeout=90)


def test_workers_open_only_their_tls_port_and_share_memory_within_a_node(alice):
    alice.submit(*THREE_ON_TWO_NODES)
    assert alice.client("""
        import numpy, psutil
        names = {w["name"]: address for address, w in client.scheduler_info()["workers"].items()}
        data = client.submit(numpy.ones, 10**6, workers=["0.0-0"])
        sums = [client.submit(numpy.sum, data, workers=[name], pure=False).result() for name in ("0.0-1", "0.1-0")]

        def facts(dask_worker):
            ways = {comm.route().medium for peer in names.values() for comm in dask_worker.rpc.available[peer]}
            return [sorted(ways), sum(c.status == "LISTEN" for c in psutil.Process().net_connections())]

        found = client.run(facts)
        answer([sums, found[names["0.0-1"]], found[names["0.1-0"]]])
    """) == [[10**6] * 2, [["shared memory"], 1], [["over TLS"], 1]]


@pytest.mark.parametrize(("protocol", "between_nodes"), [("tls-ucx", "TLS over TCP"), ("ucx", "tcp/ib0")])
def test_verify_names_the_transport_of_each_path(alice, protocol, between_nodes):
    alice.submit("--workers", "2", "--workers-per-node", "1", "--exclusive", "--protocol", protocol)
    header, *rows = alice.ibstack("verify", "--size", "1MiB").stdout.splitlines()
    assert header.split()[:4] == ["PATH", "NODES", "TRANSPORT", "BANDWIDTH"]
    assert [row.split("  ")[0] for row in rows] == ["client to worker", "client to scheduler", "worker to worker"]
    assert all(between_nodes in row and row.endswith("no") for row in rows)


def test_containers_on_one_node_share_memory(alice):
    alice.submit("--workers", "2")
    result = alice.run("srun", "--nodelist", alice.status()["nodes"][0]["host"], "ibstack", "verify", "--json")
    transports = [[lane["transport"] for lane in path["transports"]] for path in json.loads(result.stdout)["paths"]]
    assert (transports[0], transports[2]) == (["unix"], ["cma"])


@pytest.mark.parametrize(("where", "host"), [([], "login"), (["--job"], "n")])
def test_doctor(alice, lab, where, host):
    report = json.loads(alice.ibstack("doctor", "--json", *where).stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert (report["host"].rstrip("1234"), report["rdma_devices"]) == (host, [])
    assert [name for name, check in checks.items() if check["status"] != "ok"] == ["RDMA ports"]
    assert checks["interface"]["detail"].startswith("ib0, 198.19.0.")
    assert "max_map_count" in checks["memory mappings"]["detail"]
    lab.wait_until_empty(15)
