"""Writes the benchmark tables and the plot from docs/benchmarks/*.json."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks import parallel_costs

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "docs/benchmarks"
PAGES = [ROOT / "README.md", RESULTS / "README.md", ROOT / "docs/parallelism.md"]
# <!-- KIND ARGUMENT --> ... <!-- end -->
SECTION = re.compile(r"(<!-- (grid|list|sweep|summary|cost) (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)

Rows = dict[str, dict[str, Any]]


def load(name: str) -> Rows:
    """Of a case's several rows, one for each peer, the fastest counts."""
    rows: Rows = {}
    for row in json.loads((RESULTS / name).read_text()):
        rows[row["name"]] = min(rows.get(row["name"], row), row, key=lambda each: each["us"])
    return rows


OURS, PEERS = load("h100.json"), load("h100-peers.json")


def names_under(prefix: str) -> list[str]:
    names = [name for name in OURS if name.startswith(prefix)]
    if not names:
        sys.exit(f"h100.json has no case that starts with {prefix}")
    return names


def speed_up(name: str) -> float:
    return PEERS[name]["us"] / OURS[name]["us"]


def time_text(us: float) -> str:
    return f"{us:.1f}" if us < 100 else f"{us:.0f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def by_model(prefix: str) -> dict[str, dict[int, str]]:
    models: dict[str, dict[int, str]] = {}
    for name in names_under(prefix):
        _, model, tokens = name.split("/")
        models.setdefault(model, {})[int(tokens)] = name
    return {model: dict(sorted(cases.items())) for model, cases in models.items()}


def grid(prefix: str) -> str:
    """Models by token counts."""
    models = by_model(prefix)
    rows = [
        [model, *(f"{time_text(OURS[name]['us'])} ({speed_up(name):.2f}x)" for name in cases.values())]
        for model, cases in models.items()
    ]
    return table(["us (speed-up) at tokens", *map(str, next(iter(models.values())))], rows)


def listing(prefix: str) -> str:
    """A case in each row, with the columns that any of them has."""
    names = names_under(prefix)
    columns: dict[str, tuple[Rows, str, Callable[[str], str]]] = {
        "us": (OURS, "us", lambda name: time_text(OURS[name]["us"])),
        "peer us": (PEERS, "us", lambda name: time_text(PEERS[name]["us"])),
        "peer": (PEERS, "peer", lambda name: PEERS[name]["peer"]),
        "speed-up": (PEERS, "us", lambda name: f"{speed_up(name):.2f}x"),
        "time / floor": (OURS, "floor_us", lambda name: f"{OURS[name]['us'] / OURS[name]['floor_us']:.2f}"),
        "scratch MB": (OURS, "scratch_mb", lambda name: f"{OURS[name]['scratch_mb']:.1f}"),
        "host us": (OURS, "eager_host_us", lambda name: f"{OURS[name]['eager_host_us']:.0f}"),
    }
    cells = {
        title: [text(name) if key in source.get(name, {}) else "" for name in names]
        for title, (source, key, text) in columns.items()
    }
    cells = {title: column for title, column in cells.items() if any(column)}
    return table(["case", *cells], zip([name.removeprefix(prefix) for name in names], *cells.values(), strict=True))


def sweep(prefix: str) -> str:
    """Cases by numbers of rows."""
    times = {name.removeprefix(prefix): OURS[name]["us_at_rows"] for name in names_under(prefix)}
    rows = [[name, *map(time_text, each.values())] for name, each in times.items()]
    return table(["us at rows", *next(iter(times.values()))], rows)


def summary(prefixes: str) -> str:
    """A family in each row."""
    rows = []
    for prefix in prefixes.split():
        names = [name for name in names_under(prefix) if name in PEERS]
        gains = [speed_up(name) for name in names]
        peers = ", ".join(sorted({PEERS[name]["peer"] for name in names}))
        family = f"`{prefix}` against {peers}"
        rows.append([family, str(len(names)), f"{geometric_mean(gains):.2f}x", f"{min(gains):.2f}x"])
    return table(["family", "cases", "geometric mean", "worst"], rows)


def cost(mode: str) -> str:
    header, *rows = parallel_costs.TABLES[mode](lambda name: OURS[name]["us"])
    return table(header, rows)


def plot() -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    for model, cases in by_model("layer-fp8/").items():
        axes.plot(list(cases), [speed_up(name) for name in cases.values()], marker="o", label=model)
        axes.set_xscale("log", base=2)
        axes.set_xticks(list(cases), [str(tokens) for tokens in cases])
    axes.axhline(1, color="grey", linewidth=1)
    axes.set(xlabel="tokens", ylabel="speed-up over the best peer", title="FP8 experts on one H100")
    axes.legend(frameon=False)
    figure.savefig(RESULTS / "speed-up.png", dpi=110)


def update(check: bool) -> None:
    """With `check`, it only compares the tables."""
    writers = {"grid": grid, "list": listing, "sweep": sweep, "summary": summary, "cost": cost}
    for page in PAGES:
        text = SECTION.sub(lambda match: match[1] + writers[match[2]](match[3]) + match[4], page.read_text())
        if not check:
            page.write_text(text)
        elif text != page.read_text():
            sys.exit(f"{page} differs from the results. Run scripts/benchmark.py --report.")
    if not check:
        plot()
