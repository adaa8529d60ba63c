"""Imports stay shared after a fork, and Python goes on as before."""

import subprocess
import sys

from tests.lab.accounts import REPOSITORY

PROGRAM = """
import gc, importlib, json, os, re, sys, tempfile, weakref
import pandas
from ibstack.runtime.agent.immortal import immortalise_imports

def pages_copied_by_looking():
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    private = lambda: int(re.search(r"Private_Dirty: *(\\d+)", open("/proc/self/smaps_rollup").read())[1])
    before = private()
    for module in modules:
        for value in vars(module).values():
            pass
    os._exit(min((private() - before) // 100, 255))

modules = [module for name, module in sys.modules.items() if name.startswith("pandas")]
file = tempfile.NamedTemporaryFile()
mortal = pages_copied_by_looking()
immortalise_imports()
assert pages_copied_by_looking() < mortal / 3, mortal

name = file.name
del file
assert not os.path.exists(name)
importlib.reload(json)
later = weakref.ref(type("Later", (), {}))
gc.collect()
assert later() is None
print(pandas.DataFrame({"key": [1, 1], "n": [2, 3]}).groupby("key").sum().n[1])
"""


def test_looking_at_imports_copies_little_and_objects_are_still_freed():
    assert subprocess.check_output([sys.executable, "-W", "ignore", "-c", PROGRAM], cwd=REPOSITORY, text=True) == "5\n"
