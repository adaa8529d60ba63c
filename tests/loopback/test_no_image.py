"""With no image, a run has the node's software."""

import sys

import pytest

PROGRAM = """
    import distributed, subprocess
    def task():
        import tides
        return tides.HEIGHT, subprocess.check_output(["cdo"], text=True), subprocess.getoutput("command -v python")
    print(*distributed.Client().submit(task).result())
"""


def test_tasks_have_the_prologues_programs_and_modules(alice):
    alice.write("module/bin/cdo", "#!/bin/sh\nprintf regridded", 0o755)
    alice.write("module/lib/tides.py", "HEIGHT = 3")
    prologue = f"export PATH={alice.folder}/module/bin:$PATH PYTHONPATH={alice.folder}/module/lib"
    summary = alice.ibstack("submit", "--wait", "--prologue", prologue).stdout
    assert ", prologue " in summary and "container" not in summary
    result = alice.ibstack("exec", "python", alice.write("job.py", PROGRAM))
    assert result.stdout.split()[-3:] == ["3", "regridded", f"{sys.prefix}/bin/python"]


@pytest.mark.slow
@pytest.mark.parametrize("package", ["dask", "tornado"])
def test_a_package_that_has_gone_is_named_by_scale(alice, package):
    alice.run(sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", "mine")
    alice.submit("--python-env", "mine")
    error = f"raise ModuleNotFoundError(\"No module named '{package}'\")"
    alice.write(f"mine/lib/python3.{sys.version_info.minor}/site-packages/{package}.py", error)
    result = alice.ibstack("scale", "2", "--wait", check=False)
    assert result.returncode and f"No module named '{package}'" in result.stderr.partition("Hint")[0], result.stderr
