"""The manual's pages, typed as they stand."""

import pytest

from tests.lab.accounts import REPOSITORY
from tests.lab.manual import PAGES, blocks, follow, lab_lines

SAYS = {
    "README.md": ["32 workers ready", "Sum of 8 blocks: 28000000", "Stopped run"],
    "docs/quickstart.md": ["32 workers ready", "1000000.0", "Sum of 8 blocks: 28000000", "Stopped run"],
    "docs/scripts.md": ["\n1000.0\n", "| 1000.0\n", "4 workers in run", "processes=4", "kernel.json"],
    "docs/settings.md": ["16GB", "ibstack.yaml, line"],
    "docs/slurm.md": ["--array=0-2", "--nodes=2"],
    "docs/migration.md": ["--array=0-9", "--cpus-per-task=8"],
}
WITH_COMMANDS = [str(page.relative_to(REPOSITORY)) for page in PAGES if any(map(lab_lines, blocks(page)))]


@pytest.mark.parametrize("page", WITH_COMMANDS)
def test_a_page_works_as_written(alice, page):
    output = follow(REPOSITORY / page, alice)
    assert [text for text in SAYS.get(page, ()) if text not in output] == [], output
