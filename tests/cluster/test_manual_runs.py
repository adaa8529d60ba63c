"""The manual's first pages, typed as they stand."""

import pytest

from tests.lab.accounts import REPOSITORY
from tests.lab.manual import follow

SAYS = {
    "README.md": ["32 workers ready", "Sum of 8 blocks: 28000000", "Stopped run"],
    "docs/quickstart.md": ["32 workers ready", "1000000.0", "Sum of 8 blocks: 28000000", "Stopped run"],
    "docs/scripts.md": ["\n1000.0\n", "| 1000.0\n", "4 workers in run", "processes=4", "kernel.json"],
    "docs/settings.md": ["16GB", "ibstack.yaml, line"],
    "docs/slurm.md": ["--array=0-2", "--nodes=2"],
    "docs/migration.md": ["--array=0-9", "--cpus-per-task=8"],
}


@pytest.mark.parametrize("page", SAYS)
def test_a_page_works_as_written(alice, page):
    output = follow(REPOSITORY / page, alice)
    assert [text for text in SAYS[page] if text not in output] == [], output
