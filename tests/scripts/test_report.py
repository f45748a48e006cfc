"""`scripts/benchmark.py --report` and `--check`, on a copy of the docs with made-up measurements."""

import importlib
import json
import shutil

import pytest

from tests.equipment import ROOT

DECODE = "model/Qwen3-30B-A3B/decode"


@pytest.fixture
def update(tmp_path, monkeypatch):
    """Puts `rows` in the place of our measurements, and rewrites or checks the pages."""
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.syspath_prepend(ROOT / "scripts")
    peers = [{"name": f"{DECODE}/{batch}", "us": 6000, "peer": "Slowest"} for batch in (1, 8)]
    peers += [{"name": f"{DECODE}/{batch}", "us": 3000, "peer": "Fastest"} for batch in (1, 8, 32)]
    (tmp_path / "docs/benchmarks/h100-peers.json").write_text(json.dumps(peers))

    def run(rows, check=False):
        (tmp_path / "docs/benchmarks/h100.json").write_text(json.dumps(rows))
        importlib.import_module("benchmarks.report").update(check, tmp_path)
        return [
            (tmp_path / page).read_text()
            for page in ("README.md", "docs/benchmarks/README.md", "docs/benchmarks/tables.md")
        ]

    return run


def test_the_pages_show_what_was_measured_and_nothing_else(update, tmp_path):
    rows = [{"name": f"{DECODE}/8", "us": 4000}, {"name": f"{DECODE}/1", "us": 1200, "experts_touched": 8}]
    readme, summary, tables = update([*rows, {"name": "new-family/case", "us": 7, "new_figure": 5}])
    assert "**2.5 times as fast as Fastest** at batch size 1, and 0.8 times as fast at batch size 8" in readme
    assert "| Decode step, batch size 1 | 1.20 | 3.00 | 2.50x |" in readme and "batch size 32" not in readme
    assert f"| `{DECODE}/8` | Fastest | 0.75x |" in summary
    assert "| case | us | new figure |" in tables and "| new-family/case | 7.0 | 5 |" in tables
    assert "Experts in" not in readme + tables
    assert [path.name for path in tmp_path.glob("docs/benchmarks/*.png")] == ["models.png"]
    assert "models.png)" in readme and "experts.png)" not in readme

    readme, _, tables = update([{"name": "latent/a", "us": 2}, {"name": "peer/flashmla/latent/a", "us": 3}])
    assert "| Latent attention | FlashMLA | 1 | 1.50x | 1.50x |" in readme and "peer/" not in tables

    readme, _, _ = update([])
    assert "Fastest" not in readme and not list(tmp_path.glob("docs/benchmarks/*.png"))


def test_only_a_peer_with_our_rows_mark_counts_as_timed_in_the_same_run(update):
    rows = [
        {"name": "attention/a", "us": 10, "run": "second"},
        {"name": "peer/fa3/attention/a", "us": 12, "run": "first"},
        {"name": "peer/cudnn/attention/a", "us": 15, "run": "second"},
        {"name": "peer/fa2/attention/a", "us": 30, "run": "second"},
        {"name": "attention/b", "us": 10},
        {"name": "peer/fa3/attention/b", "us": 12},
    ]
    readme, _, tables = update(rows)
    assert "| FlashAttention-3 | 2 | 1.20x | 1.20x | 1.50x (1 case) |" in readme
    assert "| a | 10.0 | FlashAttention-3 | 12.0 | 1.20x | cuDNN: 15.0 us, 1.50x |" in tables
    assert "| b | 10.0 | FlashAttention-3 | 12.0 | 1.20x |  |" in tables

    rows[0]["run"] = "latest-run"
    readme, _, tables = update(rows)
    assert "same run" not in readme + tables and "latest-run" not in tables


def test_the_check_names_an_outdated_page_or_plot_and_changes_nothing(update, tmp_path):
    rows, plot = [{"name": f"{DECODE}/1", "us": 1200}], tmp_path / "docs/benchmarks/models.png"
    pages, old_plot = update(rows), plot.read_bytes()
    update(rows, check=True)
    rows[0]["us"] = 1000
    with pytest.raises(SystemExit, match=r"README.md.*tables.md.*models.png"):
        update(rows, check=True)
    assert (tmp_path / "README.md").read_text() == pages[0]
    update(rows)
    plot.write_bytes(old_plot)
    with pytest.raises(SystemExit, match=r"measurements: docs/benchmarks/models.png"):
        update(rows, check=True)
