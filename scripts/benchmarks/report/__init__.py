"""Writes the docs' tables and plots from the measurements in docs/benchmarks/*.json."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.report import full_tables, parallel_costs, plots, summaries
from benchmarks.report.results import FOLDER, ROOT, Results

PAGES = ("README.md", f"{FOLDER}/parallel.md", f"{FOLDER}/README.md", f"{FOLDER}/tables.md")
# <!-- KIND ARGUMENT ... --> generated text <!-- end -->
SECTION = re.compile(r"(<!-- ([a-z-]+)([^>\n]*) -->\n).*?(<!-- end -->)", re.DOTALL)
WRITERS: dict[str, Callable[..., str]] = {
    "headline": summaries.headline,
    "models": summaries.models,
    "parts": summaries.parts,
    "layers": summaries.layers,
    "slower": summaries.slower,
    "cost": parallel_costs.cost,
    "plot": plots.link,
    "all-cases": full_tables.all_cases,
}


def update(check: bool, root: Path = ROOT) -> None:
    """Rewrite the generated sections and the plots. With `check`, exit if one is out of date instead."""
    results, outdated = Results.load(root), []
    for page in PAGES:
        old = (root / page).read_text()
        new = SECTION.sub(lambda match: match[1] + WRITERS[match[2]](results, *match[3].split()) + match[4], old)
        if new != old:
            outdated.append(page)
            if not check:
                (root / page).write_text(new)
    for name in plots.PLOTS:
        path, panels = root / FOLDER / name, plots.PLOTS[name](results)
        if not plots.shows(path, panels):
            outdated.append(f"{FOLDER}/{name}")
            if not check:
                plots.draw(path, panels)
    if check and outdated:
        sys.exit(f"These differ from the measurements: {', '.join(outdated)}. Run scripts/benchmark.py --report.")
