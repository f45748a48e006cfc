"""The recorded measurements, and how figures and tables are written."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[3]
FOLDER = "docs/benchmarks"

# By the second part of a case's name, the peers that `scripts/benchmark.py` can time.
_TIMED_PEERS = {
    "triton": "SGLang Triton",
    "deepgemm": "DeepGEMM",
    "flashmla": "FlashMLA",
    "humming": "Humming",
    "marlin": "Marlin",
    "colonels": "FlashInfer Colonels",
    "flashinfer": "FlashInfer",
    "fa3": "FlashAttention-3",
    "fa3-paged": "FlashAttention-3 (vLLM's, paged)",
    "fa2": "FlashAttention-2",
    "cudnn": "cuDNN",
}

Rows = dict[str, dict[str, Any]]


def _fastest_rows(measured: list[dict[str, Any]]) -> Rows:
    """A case may have a row for each peer."""
    rows: Rows = {}
    for row in measured:
        rows[row["name"]] = min(rows.get(row["name"], row), row, key=lambda each: each["us"])
    return rows


class Results(NamedTuple):
    ours: Rows
    peers: Rows
    same_run: Rows  # the fastest of the peers that the same process timed as our row

    @classmethod
    def load(cls, root: Path) -> "Results":
        timed, peers = (json.loads((root / FOLDER / name).read_text()) for name in ("h100.json", "h100-peers.json"))
        ours = []
        for row in timed:
            if row["name"].startswith("peer/"):
                _, peer, case = row["name"].split("/", 2)
                peers.append(row | {"name": case, "peer": _TIMED_PEERS.get(peer, peer)})
            else:
                ours.append(row)
        # No peer has bf12, so it is compared with their bf16.
        in_bf16 = [row for row in peers if row["name"].startswith("layer-bf16/")]
        peers += [row | {"name": row["name"].replace("bf16", "bf12")} for row in in_bf16]
        runs = {(row["name"], row["run"]) for row in ours if "run" in row}
        same_run = [row for row in peers if (row["name"], row.get("run")) in runs]
        return cls(*map(_fastest_rows, (ours, peers, same_run)))

    def measured(self, prefix: str) -> list[str]:
        return [name for name in self.ours if name.startswith(prefix)]

    def compared(self, prefix: str) -> list[str]:
        """The measured cases that a peer has run too."""
        return [name for name in self.measured(prefix) if name in self.peers]

    def speed_up(self, name: str) -> float:
        return self.peers[name]["us"] / self.ours[name]["us"]

    def same_run_speed_up(self, name: str) -> float:
        return self.same_run[name]["us"] / self.ours[name]["us"]

    def by_model(self, prefix: str, step: str = "") -> dict[str, dict[int, str]]:
        """The compared cases `PREFIX/MODEL/[STEP/]SIZE`, by model and by ascending size."""
        models: dict[str, dict[int, str]] = {}
        for name in self.compared(prefix):
            _, model, *steps, size = name.split("/")
            if steps == step.split():
                models.setdefault(model, {})[int(size)] = name
        return {model: dict(sorted(cases.items())) for model, cases in models.items()}


def time_text(time: float) -> str:
    return f"{time:.1f}" if time < 100 else f"{time:.0f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """Markdown, or nothing if there are no rows. The columns after `text_columns` are aligned right."""
    if not (rows := list(rows)):
        return ""
    lines = [header, ["---"] * text_columns + ["--:"] * (len(header) - text_columns), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
