"""The short tables and sentences of the README and the benchmark page. Each is empty if it has no measurements."""

from statistics import geometric_mean

from benchmarks.models import QWEN
from benchmarks.report.families import FAMILIES, family_of
from benchmarks.report.results import Results, table, time_text

CARD_SPREAD = 1.03  # H100s of one model differ by this much in memory bandwidth.


def _peer_names(results: Results, names: list[str]) -> str:
    """FlashInfer's backends count as one library."""
    return ", ".join(sorted({results.peers[name]["peer"].split()[0] for name in names}))


def headline(results: Results) -> str:
    if steps := results.by_model("model/", "decode").get(QWEN):
        (small, first), (large, last) = min(steps.items()), max(steps.items())
        return (
            f"On one H100, {QWEN} in FP8 decodes **{results.speed_up(first):.1f} times as fast as"
            f" {results.peers[first]['peer']}** at batch size {small}, and {results.speed_up(last):.1f} times as fast"
            f" at batch size {large}.\n"
        )
    if names := results.compared("layer-fp8/"):
        mean = geometric_mean(map(results.speed_up, names))
        return f"On one H100, its FP8 experts are on average **{mean:.2f} times as fast** as the best other kernels.\n"
    return ""


def models(results: Results) -> str:
    lines = []
    for step, label in ("decode", "Decode step, batch size {}"), ("prefill", "Prefill of {} tokens"):
        lines += [(label, results.by_model("model/", step))]
    names = sorted({model for _, cases in lines for model in cases})
    if not names:
        return ""

    def cells(name: str | None) -> list[str]:
        if name is None:
            return ["", "", ""]
        times = (rows[name]["us"] / 1000 for rows in (results.ours, results.peers))
        return [*(f"{ms:.2f}" if ms < 10 else time_text(ms) for ms in times), f"{results.speed_up(name):.2f}x"]

    rows = [
        [label.format(size), *(cell for model in names for cell in cells(cases.get(model, {}).get(size)))]
        for label, cases in lines
        for size in sorted({size for sizes in cases.values() for size in sizes})
    ]
    peer = _peer_names(results, results.compared("model/"))
    header = ["Milliseconds", *(title for model in names for title in (model, peer, "Speed-up"))]
    return (
        f"`CausalLM` against {peer} with its default kernels, on one H100. Both run random FP8 weights, and decode with"
        f" 1024 tokens of context.\n\n{table(header, rows)}"
    )


def _same_run_cell(results: Results, names: list[str]) -> list[str]:
    gains = [results.same_run_speed_up(name) for name in names if name in results.same_run]
    text = f"{geometric_mean(gains):.2f}x ({len(gains)} case{'s' * (len(gains) > 1)})" if gains else ""
    return [text] if results.same_run else []


def parts(results: Results) -> str:
    rows = []
    for family in FAMILIES:
        if family.prefix != "model/" and (
            names := [name for name in results.compared("") if family_of(name) is family]
        ):
            gains = [results.speed_up(name) for name in names]
            figures = str(len(names)), f"{geometric_mean(gains):.2f}x", f"{min(gains):.2f}x"
            rows.append([family.title, _peer_names(results, names), *figures, *_same_run_cell(results, names)])
    header = ["Part", "Fastest other libraries", "Cases", "Mean speed-up", "Worst case"]
    return table(header + ["Over peers timed in the same run"] * bool(results.same_run), rows, text_columns=2)


def layers(results: Results, prefix: str) -> str:
    """A row for each model, and a column for each number of tokens."""
    cases = results.by_model(prefix)
    sizes = sorted({size for each in cases.values() for size in each})

    def cell(name: str | None) -> str:
        return f"{time_text(results.ours[name]['us'])} ({results.speed_up(name):.2f}x)" if name else ""

    rows = [[model, *(cell(each.get(size)) for size in sizes)] for model, each in cases.items()]
    return table(["us (speed-up) by tokens", *map(str, sizes)], rows)


def slower(results: Results) -> str:
    """The cases that a peer wins by more than cards differ."""
    margin = f"by more than {CARD_SPREAD - 1:.0%}"
    rows = [
        [f"`{name}`", results.peers[name]["peer"], f"{results.speed_up(name):.2f}x"]
        for name in results.compared("")
        if results.speed_up(name) < 1 / CARD_SPREAD
    ]
    if not rows:
        return f"No peer is faster {margin} in any measured case.\n"
    return f"A peer is faster {margin} in these cases:\n\n{table(['Case', 'Peer', 'Speed-up'], rows, text_columns=2)}"
