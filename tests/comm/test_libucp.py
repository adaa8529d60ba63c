"""The binding against UCX's own headers, and the choice of transports."""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ibstack.comm import libucp
from ibstack.comm.media import Medium, choose_medium, transports
from tests.lab.accounts import unavailable


def test_structs_and_constants_match_the_headers(tmp_path):
    include = Path(sys.base_prefix, "include")
    if not shutil.which("gcc") or not (include / "ucp/api/ucp.h").exists():
        unavailable("this needs gcc and UCX's headers")
    expected = {name: value for name, value in vars(libucp).items() if name.startswith(("UCS_", "UCP_"))}
    for name, struct in vars(libucp).items():
        if name.startswith("ucp_"):
            for field, kind in struct._fields_:
                expected[f"offsetof({name}, {field})"] = getattr(struct, field).offset
                expected[f"sizeof((({name} *)0)->{field})"] = ctypes.sizeof(kind)
    expected |= {
        "sizeof(ucs_status_t)": 1,
        "sizeof(ucp_transport_entry_t)": ctypes.sizeof(libucp.ucp_transport_entry_t),
    }
    prints = "".join(f'printf("%ld\\n", (long)({expression}));' for expression in expected)
    source = f"#include <stddef.h>\n#include <stdio.h>\n#include <ucp/api/ucp.h>\nint main(void) {{{prints}}}"
    subprocess.run(["gcc", f"-I{include}", "-xc", "-", "-o", tmp_path / "probe"], input=source, text=True, check=True)
    assert dict(zip(expected, map(int, subprocess.check_output(tmp_path / "probe").split()), strict=True)) == expected


@pytest.mark.parametrize(
    ("variable", "near", "far", "network"),
    [
        ("all", "posix,cma", "sysv", "ib"),
        ("ib,sm,self", "posix,cma", "sysv", "ib"),
        ("rc_x,dc,cuda", "", "", "rc_x,dc"),
        ("sysv,tcp", "sysv", "sysv", "tcp"),
        ("cma,ud", "", "", "ud"),
        ("^posix,dc", "sysv,cma", "sysv", "^tcp,sm,self,posix,dc"),
        ("^ib,sm", "", "", ""),
    ],
)
def test_ucx_tls_is_obeyed_and_tcp_is_used_only_where_named(variable, near, far, network):
    assert [",".join(transports(way, variable)) for way in Medium] == [near, far, network]


def test_the_nearest_way_that_both_ends_have_is_taken():
    ours = {"NEAR": "container 1", "FAR": "node 1", "NETWORK": True}
    assert choose_medium(ours, ours) is Medium.SAME_CONTAINER
    assert choose_medium(ours, ours | {"NEAR": "container 2"}) is Medium.SAME_NODE
    assert choose_medium(ours, {"NEAR": "container 3", "FAR": "node 2", "NETWORK": True}) is Medium.NETWORK
    bare = {"NEAR": [], "FAR": [], "NETWORK": False}
    assert choose_medium(ours, bare) is choose_medium(bare, ours) is choose_medium(bare, bare) is None
