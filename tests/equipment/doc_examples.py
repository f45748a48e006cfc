"""The code blocks of the README and the docs."""

import re

from tests.equipment import ROOT

PAGES = ["README.md", "README_CN.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]


def blocks(page, language=None):
    """Pairs of a language and the code, or only the code in `language`."""
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    return [code for kind, code in found if kind == language] if language else found


def run_examples(page, **names):
    """Runs a page's Python blocks in order, with the `names` that the reader would bring, and returns all names."""
    for example in blocks(page, "python"):
        exec(compile(example, page, "exec"), names)
    return names
