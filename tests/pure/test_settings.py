"""Settings files as people save them, and the layers."""

import codecs

import pytest

from tests.pure.login_node import LoginNode

CLEAN = """\
workers: 2000
workers_per_node: 128
memory_per_worker: 2GB
time: 12h
rdma: "off"
slurm:
  partition: compute
  account: "0123"
  exclusive: true
env:
  VERSION: "3.10"
  PLACE: Zürich
"""


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    return LoginNode(tmp_path, monkeypatch, capsys)


def test_a_clean_file(node):
    settings = node.settings(CLEAN)
    assert (settings["workers"], settings["memory_per_worker"], settings["time"]) == (2000, 2 * 10**9, 43200)
    assert (settings["rdma"], settings["slurm"]["account"], settings["slurm"]["exclusive"]) == ("off", "0123", True)
    assert settings["env"] == {"VERSION": "3.10", "PLACE": "Zürich"}


VARIANTS = {
    "BOM": codecs.BOM_UTF8 + CLEAN.encode(),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "comments": "# mine\n---\n" + CLEAN.replace("\n", "  # why\n\n"),
    "Latin-1 comment": b"# f\xfcr mich\n" + CLEAN.encode(),
    "hyphens": CLEAN.replace("_per_", "-per-"),
    "case": CLEAN.replace("workers", "WORKERS").replace("slurm", "Slurm").replace("2GB", "2gb").replace("12h", "12H"),
    "no quotes": CLEAN.replace('"', ""),
    "quoted numbers": CLEAN.replace("128", "'128'").replace("true", '"true"'),
    "grouped": CLEAN.replace("2000", "2,000").replace("2GB", "2,000 MB"),
    "clock": CLEAN.replace("12h", "12:00:00"),
    "days": CLEAN.replace("12h", "0-12"),
    "empty values": CLEAN + "threads:\nqos: ~\nname: None\nreservation: ''\nbind: []\nucx:\nmin_workers: ''\n",
    "off as false": CLEAN.replace('"off"', "false"),
    "full-width": CLEAN.replace("off", "\uff4f\uff46\uff46"),
    "tab after colon": CLEAN.replace(": ", ":\t"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "plain slurm keys": CLEAN.replace("  partition: compute\n", "") + "partition: [compute]\n",
    "dotted keys": CLEAN.replace("  PLACE: Zürich", "env.PLACE: Zürich"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(node, variant):
    assert node.settings(VARIANTS[variant]) == node.settings(CLEAN)


BOMB = "a0: &a0 [x, x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("\nworkres: 2", ["ibstack.yaml, line 2", "workres", "did you mean workers?"]),
        ("slurm:\n  partiton: a", ["line 2", "did you mean slurm.partition?"]),
        ("walltime: 1h", ["did you mean time?"]),
        ("jobqueue: {slurm: {}}", ["init --from-jobqueue"]),
        ("slurm: compute", ["slurm is a section"]),
        ("time: 1h\nworkers: 2\ntime: 2h", ["line 3", "time is set twice, first on line 1"]),
        ("min-workers: 1\nMin_Workers: 1", ["line 2", "set twice"]),
        ("account: a\nslurm: {account: b}", ["line 2", "set twice"]),
        ("profiles: {GPU: {}, gpu: {}}", ["set twice"]),
        ("time: 90", ["line 1: time", "90m"]),
        ("time: 1:30", ["line 1: time", "1h30m or 1m30s"]),
        ("memory_per_worker: 2000", ["line 1: memory_per_worker", "2000MiB"]),
        ("env: {HOSTS: a,b}", ["b stands alone after a comma", "quotes"]),
        ("{workers: 2,000}", ["000 stands alone"]),
        ("account: \u201cmine\u201d", ["typographic quotes"]),
        ("```yaml\nworkers: 2\n```", ["line 1", "remove the ``` lines"]),
        ("workers:2", ["a space after the colon"]),
        ("slurm:\n\tpartition: a", ["line 2", "not tabs"]),
        (b"account: f\xfcr", ["line 1", "UTF-8"]),
        ("protocol: ib", ["tls-ucx, ucx, tls, tcp"]),
        ("format: 2", ["upgrade ibstack"]),
        ("workers: 2\nmin_workers: 3", ["min_workers (ibstack.yaml, line 2)", "workers (ibstack.yaml, line 1)"]),
        ("protocol: tcp\nrdma: require", ["line 1", "line 2", "has no UCX"]),
        ("protocol: ucx\nucx: {tcp: false}", ["ucx.tcp (ibstack.yaml, line 2)", "ucx.rdmacm: true"]),
        ("slurm: {options: [-t 10]}", ["use the time setting"]),
        ("slurm: {options: [--part=a]}", ["use the slurm.partition setting"]),
        ("slurm: {options: [--dependency=afterok:7]}", ["scheduler.options"]),
        ("slurm: {omit: [-t]}", ["long name"]),
        ("env: {UCX_TLS: rc}", ["ucx.env"]),
        ("runs_dir: $NOWHERE/runs", ["line 1: runs_dir", "$NOWHERE, which is not set"]),
        ("name: my run", ["line 1: name", "'my run'"]),
        ('account: "a\\nb"', ["line 1: slurm.account", "line break"]),
        ("workers: 1000001", ["from 1 to 1,000,000"]),
        pytest.param("#" * 1_000_001, ["over 1 MB"], id="large"),
        pytest.param("dask: " + "[" * 30 + "]" * 30, ["nested over 20 deep"], id="deep"),
        pytest.param("dask: " + "[" * 900_000, ["line 1", "nest"], id="very deep"),
        pytest.param(BOMB, ["expands to over"], id="bomb"),
        ("dask: &a [*a]", ["refers to nothing"]),
        ("workers: !!python/object/apply:os.getpid []", ["means nothing here"]),
    ],
)
def test_a_wrong_file_is_refused_with_its_place_and_what_to_write(node, content, expected):
    node.write("ibstack.yaml", content)
    error = node.refusal("config")
    assert [part for part in expected if part not in error] == [], error


def test_ucx_goes_without_tcp_on_rdmacm(node):
    assert node.settings("protocol: ucx\nucx: {tcp: false, rdmacm: true}")["ucx"]["tcp"] is False


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--workers", ""], "workers: the value is empty"),
        (["--workers", "2", "--set", "workers=3"], "set twice"),
        (["--set", "workers"], "KEY=VALUE"),
        (["--env", "NAME"], "NAME=VALUE"),
        (["--config", "absent.yaml"], "cannot read absent.yaml"),
        (["--profile", "gpu"], "there are no profiles"),
    ],
)
def test_wrong_flags(node, words, expected):
    assert expected in node.refusal("config", *words)


def test_each_layer_beats_the_last_and_config_says_which(node, monkeypatch):
    monkeypatch.setenv("SBATCH_ACCOUNT", "from-shell")
    monkeypatch.setenv("IBSTACK_IMAGE", "from-module")
    site = node.write("site.yaml", "workers: 1\nthreads: 1\ntime: 1h\nqos: a\nbind: /a\nenv: {A: 1, B: 1}\nimage: old")
    user = node.write("home/.config/ibstack/config.yaml", "workers: 2\nthreads: 2\ntime: 2h\nreservation: r")
    node.write("ibstack.yaml", "workers: 3\nthreads: 3\nbind: [/b]\nreservation: ''")
    words = ("--workers", "4", "--set", "env.B=2", "--set", "scheduler.memory=8G")
    rows = {row.split()[0]: " ".join(row.split()[1:]) for row in node.ibstack("config", *words).out.splitlines()}
    expected = {
        "slurm.account": "from-shell $SBATCH_ACCOUNT",
        "slurm.qos": f"a {site}, line 4",
        "time": f"2h {user}, line 3",
        "image": "from-module $IBSTACK_IMAGE",
        "threads": "3 ibstack.yaml, line 2",
        "slurm.reservation": "(unset) ibstack.yaml, line 4",
        "bind": f"/a, /b {site}, line 5; ibstack.yaml, line 3",
        "workers": "4 command line",
        "env": f"A=1, B=2 {site}, line 6; command line",
        "scheduler.memory": "8GiB command line",
        "protocol": "tls-ucx default",
    }
    assert {key: rows[key] for key in expected} == expected
    assert node.json("config", "--config", node.write("other.yaml", "image: mine"))["threads"] == 2


def test_a_profile_beats_what_is_weaker_than_the_place_that_asks_for_it(node):
    node.write("site.yaml", "partition: cpu\nprofiles:\n  gpu: {partition: gpu, time: 4h, gpus_per_node: 4}")
    node.write("home/.config/ibstack/config.yaml", "profiles: {gpu: {account: mine}}")
    by_flag = node.settings("time: 2h", "--profile", "gpu")
    assert (by_flag["slurm"]["partition"], by_flag["slurm"]["account"], by_flag["time"]) == ("gpu", "mine", 14400)
    assert "(profile gpu)" in node.ibstack("config", "--profile", "gpu").out
    assert node.settings("time: 2h", "--profile", "gpu", "--time", "3h")["time"] == 10800
    by_file = node.settings("time: 2h\nprofile: gpu")
    assert (by_file["slurm"]["partition"], by_file["time"]) == ("gpu", 7200)
    assert node.settings("")["slurm"]["partition"] == "cpu"
    assert "did you mean gpu?" in node.refusal("config", "--profile", "gpus")


def test_a_stronger_layer_can_undo_sizes(node):
    file = "workers: 32\nworkers_per_node: 16\nmemory_per_worker: 1GB"
    assert node.settings(file, "--memory-per-worker", "Auto")["memory_per_worker"] is None
    assert [node.settings(file, "--adapt", span)["workers"] for span in ("2:10", "2:100")] == [2, 32]
    assert node.settings(file, "--gpus-per-node", "4")["workers_per_node"] is None
    assert "outside adapt's range" in node.refusal("config", "--adapt", "2:10", "--workers", "32")


def test_only_the_site_can_change_its_trusted_keys(node):
    site = node.write("site.yaml", "trusted_keys: /etc/site.pem")
    assert node.settings("trusted_keys: [/etc/site.pem]")["trusted_keys"] == ["/etc/site.pem"]
    node.write("ibstack.yaml", "trusted_keys: []")
    assert str(site) in node.refusal("config")


def test_only_a_whole_part_of_a_path_is_a_variable(node, monkeypatch):
    monkeypatch.setenv("USER", "me")
    settings = node.settings("runs_dir: /data/$USER/runs\nbind: ['/${USER}:/x', /a$USER, /$(id)]\nscratch: /l/$USER")
    assert (settings["runs_dir"], settings["bind"]) == ("/data/me/runs", ["/me:/x", "/a$USER", "/$(id)"])
    assert settings["scratch"] == "/l/$USER"


def test_dask_values_are_typed_but_a_time_stays_text(node):
    settings = node.settings("dask: {a: 0.8, b: false, c: 12:00:00, d: '0.7', e: 0123, g: '3.10'}", "--dask", "f=3")
    assert settings["dask"] == {"a": 0.8, "b": False, "c": "12:00:00", "d": 0.7, "e": "0123", "f": 3, "g": "3.10"}
