"""The pages of the manual, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def pages():
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, name=None):
    """Each block of code, with the name of its page."""
    return [
        (page.name, code)
        for page in pages()
        if name in (None, page.name)
        for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    ]
