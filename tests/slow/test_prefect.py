"""The real prefect-dask, given only the name of the class."""

from tests.lab import accounts, environments
from tests.lab.cluster import eventually, running_cluster

FLOW = """
    import json, socket
    from prefect import flow, task
    from prefect_dask import DaskTaskRunner, get_dask_client

    runner = DaskTaskRunner(
        cluster_class="ibstack.SLURMCluster",
        cluster_kwargs={"cores": 2, "processes": 1, "memory": "4GB", "walltime": "00:20:00"},
        adapt_kwargs={"minimum": 1, "maximum": 2},
    )

    @task
    def square(n):
        return [n * n, socket.gethostname()]

    @flow(task_runner=runner)
    def squares():
        results = square.map(range(4)).result()
        with get_dask_client() as client:  # by the address alone
            return [results, client.submit(abs, -1).result()]

    if __name__ == "__main__":
        print(json.dumps(squares()))
"""


def test_a_flow_runs_on_an_adapting_cluster(image):
    accounts.require("slurmctld")
    prefix = environments.consumers()
    with running_cluster(image) as lab:
        alice = lab.session()
        variables = {"PREFECT_HOME": alice.folder / "prefect", "PREFECT_API_URL": "http://198.18.0.254:4200/api"}
        variables |= {
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "DO_NOT_TRACK": "1",
            "PATH": f"{prefix}/bin:{accounts.PATH}",
        }
        with open(lab.folder / "prefect.log", "w") as log:
            alice.start(
                "prefect", "server", "start", "--host=198.18.0.254", "--no-ui", env=variables, stdout=log, stderr=log
            )
        eventually(lambda: ":4200" in alice.run("ss", "-ltn").stdout, 180)
        results, by_address = alice.program(prefix / "bin/python", FLOW, env=variables, timeout=400)
        assert ([value for value, _ in results], by_address) == ([0, 1, 4, 9], 1)
        assert {host[0] for _, host in results} == {"n"}
        assert lab.jobs() == []
