"""The README's and the manual's examples run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text("utf-8") for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    sorted(page for page, text in PAGES.items() if "```python" in text),
    ids=lambda p: p.name,
)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = PAGES[page], {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "A block is indented, or is not closed."
    for block in blocks:
        above = "\n" * text.count("\n", 0, block.start(1))  # for the page's own line numbers
        exec(compile(above + block[1], page, "exec"), namespace)


def test_links_lead_to_files_that_exist():
    broken = [
        f"{page.name}: {target}"
        for page, text in PAGES.items()
        for target in re.findall(r"\]\(([^):#\s]+)[#)]", BLOCK.sub("", text))
        if not (page.parent / target).exists()
    ]
    assert not broken
