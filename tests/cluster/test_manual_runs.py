"""The manual's pages, typed as they stand. tests/slow has the others."""

import pytest

from tests.lab.accounts import REPOSITORY
from tests.lab.manual import QUICK_PAGES, follow

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("page", QUICK_PAGES)
def test_a_page_works_as_written(alice, page):
    output = follow(REPOSITORY / page, alice)
    assert [text for text in QUICK_PAGES[page] if text not in output] == [], output
