"""The plots. Each file records the points that it shows, so that a check does not depend on how they are rendered."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.report.results import Results


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str
    lines: dict[str, dict[int, float]]
    peer_lines: dict[str, dict[int, float]]  # If there are none, y is a speed-up.


def _models(results: Results) -> list[Panel]:
    panels = []
    for model, cases in sorted(results.by_model("model/", "decode").items()):
        ours, theirs = (
            {size: round(1e6 / rows[name]["us"], 1) for size, name in cases.items()}
            for rows in (results.ours, results.peers)
        )
        peer = results.peers[next(iter(cases.values()))]["peer"]
        labels = f"{model} in FP8, one H100", "batch size", "tokens/s for each request"
        panels.append(Panel(*labels, {"paddle_moe": ours}, {peer: theirs}))
    return panels


def _experts(results: Results) -> list[Panel]:
    panels = []
    for weight_format in "fp8", "nvfp4":
        lines = {
            model: {size: round(results.speed_up(name), 3) for size, name in cases.items()}
            for model, cases in results.by_model(f"layer-{weight_format}/").items()
        }
        if lines:
            labels = f"{weight_format.upper()} experts, one H100", "tokens", "speed-up over the fastest peer"
            panels.append(Panel(*labels, lines, {}))
    return panels


PLOTS: dict[str, Callable[[Results], list[Panel]]] = {"models.png": _models, "experts.png": _experts}


def link(results: Results, path: str) -> str:
    """The Markdown that shows the plot at `path`, if it has anything to show."""
    panels = PLOTS[Path(path).name](results)
    return f"![{'; '.join(panel.title for panel in panels)}]({path})\n" if panels else ""


def shows(path: Path, panels: list[Panel]) -> bool:
    return (
        json.dumps(panels).encode() in path.read_bytes() if panels and path.exists() else path.exists() == bool(panels)
    )


def draw(path: Path, panels: list[Panel]) -> None:
    if not panels:
        return path.unlink()
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6 * len(panels), 3.3), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for label, points in panel.lines.items():
            axes.plot(list(points), list(points.values()), marker="o", label=label)
        for label, points in panel.peer_lines.items():
            axes.plot(list(points), list(points.values()), marker="o", label=label, color="grey", linestyle="--")
        if panel.peer_lines:
            axes.set_ylim(bottom=0)
        else:
            axes.axhline(1, color="grey", linewidth=1)
        sizes = sorted({size for points in panel.lines.values() for size in points})
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, [str(size) for size in sizes])
        axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
        axes.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=100, metadata={"Description": json.dumps(panels)})
