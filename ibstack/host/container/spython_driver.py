"""Calls spython in a process of its own: it can exit, and takes no folder or environment as arguments."""

import ctypes
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

_CLONE_NEWUSER, _CLONE_NEWNS = 0x10000000, 0x20000


def regain_capabilities() -> None:
    """Enter a user namespace with the same ids, in which root has the capabilities that Apptainer asks for."""
    parent = os.getpid()
    wait_end, signal_end = os.pipe()
    mapper = os.fork()
    if not mapper:
        os.read(wait_end, 1)
        for name in ("uid_map", "gid_map"):
            ranges = [line.split() for line in Path("/proc/self", name).read_text().splitlines()]
            # Apptainer takes a map of every id for no namespace, and would have debootstrap make devices.
            lines = [f"{first} {first} {min(int(count), 2**32 - 2)}\n" for first, _, count in ranges]
            Path(f"/proc/{parent}", name).write_text("".join(lines))
        os._exit(0)
    ctypes.CDLL(None).unshare(_CLONE_NEWUSER | _CLONE_NEWNS)
    os.write(signal_end, b".")
    os.waitpid(mapper, 0)


def build(client: Any, image: str, definition: str, lacks_capabilities: str, *options: str) -> int:
    if lacks_capabilities:
        regain_capabilities()
    # The signal is for Apptainer, which needs a reader of its output while it cleans up.
    signal.signal(signal.SIGTERM, lambda *_: None)
    from spython.utils import terminal

    # spython reads the build's stderr only at the end, so a long one would fill the pipe and hang.
    module: Any = sys.modules["spython.main.build"]
    module.stream_command = lambda command, **_: terminal.stream_command(command, output_type="both")
    _, lines = client.build(definition, image, options=list(options), sudo=False, stream=True, quiet=True)
    try:
        for line in lines:
            print(line, end="", flush=True)
    except subprocess.CalledProcessError as error:
        return error.returncode
    return 0


def inspect(client: Any, image: str) -> int:
    answer = client.inspect(image)
    if "attributes" not in answer:
        print(*answer.get("message", ()), file=sys.stderr)
        return 1
    print(json.dumps(answer["attributes"]["labels"]))
    return 0


if __name__ == "__main__":
    from spython.main import Client

    sys.exit((build if sys.argv[1] == "build" else inspect)(Client, *sys.argv[2:]))
