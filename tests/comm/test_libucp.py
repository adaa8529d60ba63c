"""The binding against UCX's own headers, and the choice of transports."""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ibstack.comm import libucp
from ibstack.comm.transports import network_transports, shared_memory_transports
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
    ("variable", "within_a_node", "network"),
    [
        ("all", "posix,sysv,cma,knem,xpmem", "ib"),
        ("ib,sm,self", "posix,sysv,cma,knem,xpmem", "ib"),
        ("rc_x,dc,cuda", "", "rc_x,dc"),
        ("sysv,tcp", "sysv", "tcp"),
        ("cma,ud", "cma", "ud"),
        ("^mm,dc", "cma,knem", "^tcp,sm,self,mm,dc"),
        ("^ib,sm", "", ""),
    ],
)
def test_ucx_tls_is_obeyed_and_tcp_is_used_only_where_named(variable, within_a_node, network):
    assert ",".join(shared_memory_transports(variable)) == within_a_node
    assert ",".join(network_transports(variable)) == network
