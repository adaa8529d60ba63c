"""Requests that are refused before anything is queued. tests/cluster has those about images."""

import pytest


@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        (["--workers", "0"], {}, "0 is out of range"),
        (["--partition", "bacth"], {}, "did you mean batch?"),
        (["--time", "3h"], {}, "partition batch allows 2h"),
        (["--workers", "600"], {}, "has room for"),
        ([], {"PATH": "/nowhere"}, "sbatch is not on your PATH"),
    ],
)
def test_bad_input_gets_one_error_and_leaves_nothing(alice, lab, words, env, message):
    program = alice.run("which", "ibstack").stdout.strip()
    result = alice.run(program, "submit", *words, env=env, check=False)
    assert result.returncode == 2
    assert message in result.stderr
    assert (result.stderr.count("Error:"), result.stderr.count("Hint:"), result.stdout) == (1, 1, "")
    assert "Traceback" not in result.stderr
    lab.wait_until_empty(15)
    assert list(alice.folder.glob(".home/runs/*")) == []
