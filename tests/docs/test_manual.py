import re

import pytest

from docs.reference import DOCS, refreshed
from helpers import ROOT
from sfda_engine.testing import check_plugin

PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_page_matches_the_code_and_its_links_lead_somewhere(page):
    assert page.read_text() == refreshed(page), "run: python tests/docs/reference.py"
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_plugin_in_the_guide_keeps_the_rules(tmp_path):
    program = re.search(r"```python\n(.*?)```", (DOCS / "writing-a-plugin.md").read_text(), re.S)
    (tmp_path / "teacher.py").write_text(program[1])
    check_plugin(tmp_path / "teacher.py")
