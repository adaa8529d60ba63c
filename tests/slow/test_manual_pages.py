"""Every further page of the manual that has commands, typed as it stands. Each command has to succeed."""

import pytest

from tests.cluster.conftest import alice, lab  # noqa: F401
from tests.lab.accounts import REPOSITORY
from tests.lab.manual import PAGES, QUICK_PAGES, blocks, follow, lab_lines

SAYS = {
    "docs/how-to/migration.md": ["--array=0-9", "--cpus-per-task=8"],
    "docs/tutorial/quickstart.md": ["32 workers ready", "1000000.0", "Sum of 8 blocks: 28000000", "Stopped run"],
    "docs/how-to/scripts.md": ["\n1000.0\n", "| 1000.0\n", "4 workers in run", "processes=4", "kernel.json"],
}
WITH_COMMANDS = [str(page.relative_to(REPOSITORY)) for page in PAGES if any(map(lab_lines, blocks(page)))]


@pytest.mark.parametrize("page", [page for page in WITH_COMMANDS if page not in QUICK_PAGES])
def test_a_page_works_as_written(alice, page):  # noqa: F811
    output = follow(REPOSITORY / page, alice)
    assert [text for text in SAYS.get(page, ()) if text not in output] == [], output
