"""Times every public op and layer on one CPU core, and writes docs/benchmarks/cpu.json and the tables of cpu.md."""

import json
import logging
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from benchmarks import choose
from benchmarks.cpu import layers, operators
from benchmarks.cpu.work import Work, normal
from benchmarks.report.results import FOLDER, ROOT, table
from paddle_moe.backends import cpu

ROWS, PAGE = ROOT / FOLDER / "cpu.json", ROOT / FOLDER / "cpu.md"
SECTION = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
CACHE_SWEEP_BYTES = 256 << 20

Rows = dict[str, dict[str, Any]]


class Stopwatch:
    """Counts the process's CPU time, which other programs disturb less than the clock's."""

    def __init__(self) -> None:
        self.sweep = np.ones(CACHE_SWEEP_BYTES // 4, np.float32)

    def median_us(self, call: Callable[[], Any]) -> float:
        call()
        laps: list[float] = []
        while len(laps) < 3 or (len(laps) < 15 and sum(laps) < 0.3):
            self.sweep.max()
            start = time.process_time()
            call()
            laps.append(time.process_time() - start)
        return statistics.median(laps) * 1e6


def measure_machine(stopwatch: Stopwatch) -> dict[str, Any]:
    size = 2048
    matrix = normal(size, size, dtype="float32")
    array, one = matrix.numpy(), paddle.ones([1])
    products = {"NumPy": lambda: array @ array, "Paddle": lambda: matrix @ matrix}
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": f"{model[1] if model else 'unknown'}, {cpu.instructions()}",
        "read_gb_s": round(CACHE_SWEEP_BYTES / stopwatch.median_us(stopwatch.sweep.max) / 1e3, 1),
        "gflops": {name: round(2 * size**3 / stopwatch.median_us(call) / 1e3) for name, call in products.items()},
        "one_op_us": round(stopwatch.median_us(lambda: one + one), 1),
    }


def measure(stopwatch: Stopwatch, work: Work) -> dict[str, Any]:
    return {"us": round(stopwatch.median_us(work.call), 1), "bytes": round(work.bytes), "flops": round(work.flops)}


def best_gflops(rows: Rows) -> float:
    cases = (row["flops"] / row["us"] / 1e3 for row in rows.values() if "flops" in row)
    return max(*rows["machine"]["gflops"].values(), *cases)


def times_limit(rows: Rows, name: str) -> str:
    row, machine = rows[name], rows["machine"]
    limit, bound = max(
        (row["bytes"] / machine["read_gb_s"] / 1e3, "memory"),
        (row["flops"] / best_gflops(rows) / 1e3, "arithmetic"),
        (machine["one_op_us"], "one op"),
    )
    return f"{row['us'] / limit:.{int(row['us'] < 10 * limit)}f} ({bound})"


def milliseconds(row: dict[str, Any]) -> str:
    return f"{row['us'] / 1000:.3g}" if row["us"] < 999e3 else f"{row['us'] / 1000:.0f}"


def machine_table(rows: Rows) -> str:
    machine = rows["machine"]
    lines = [["reading memory", f"{machine['read_gb_s']} GB/s"]]
    lines += [[f"a float32 product in {name}", f"{rate} GFLOP/s"] for name, rate in machine["gflops"].items()]
    lines += [["the best rate of any product here", f"{best_gflops(rows):.0f} GFLOP/s"]]
    lines += [["one Paddle op on one value", f"{machine['one_op_us']} us"]]
    return table([f"one core of {machine['cpu']}", "measured"], lines)


def granite_table(rows: Rows) -> str:
    def cell(kind: str, tokens: int) -> str:
        row, peer = rows[f"granite/{kind}/{tokens}"], rows[f"granite/{layers.PEER}/{tokens}"]
        return milliseconds(row) + ("" if row is peer else f" ({peer['us'] / row['us']:.1f}x)")

    lines = [[f"`{kind}`", *(cell(kind, tokens) for tokens in layers.GRANITE_TOKENS)] for kind in layers.GRANITE_KINDS]
    return table(["ms (speed-up) at tokens", *map(str, layers.GRANITE_TOKENS)], lines)


def sizes_table(rows: Rows, prefix: str) -> str:
    sizes: dict[str, list[str]] = {}
    for name in rows:
        if name.startswith(prefix):
            sizes.setdefault(name.split("/")[1], []).extend([milliseconds(rows[name]), times_limit(rows, name)])
    header = ["case", "small, ms", "time / limit", "large, ms", "time / limit"]
    return table(header, ([f"`{case}`", *cells] for case, cells in sizes.items()))


def page_with_tables(rows: Rows) -> str:
    tables = {"machine": machine_table(rows), "granite": granite_table(rows)}
    tables |= {prefix: sizes_table(rows, f"{prefix}/") for prefix in ("layers", "ops")}
    return SECTION.sub(lambda match: match[1] + tables[match[2]] + match[3], PAGE.read_text())


def recorded() -> Rows:
    return {row.pop("name"): row for row in json.loads(ROWS.read_text())}


def check_tables() -> None:
    if page_with_tables(recorded()) != PAGE.read_text():
        sys.exit(f"{PAGE} differs from {ROWS}.")


def run(prefixes: Sequence[str]) -> None:
    if not cpu.is_built():
        sys.exit(cpu.NOT_BUILT)
    rows, cases = recorded(), layers.cases() | operators.cases()
    chosen = choose(["machine", *cases], prefixes)
    logging.getLogger().setLevel(logging.WARNING)
    paddle.set_device("cpu")
    stopwatch = Stopwatch()
    for name in chosen:
        paddle.seed(0)
        rows[name] = measure_machine(stopwatch) if name == "machine" else measure(stopwatch, cases[name]())
        print(name, *rows[name].values(), flush=True)
        lines = (json.dumps({"name": key} | rows[key]) for key in ["machine", *cases] if key in rows)
        ROWS.write_text("[\n" + ",\n".join(lines) + "\n]\n")
    PAGE.write_text(page_with_tables(recorded()))  # In the order of the file, as `check_tables` expects.
