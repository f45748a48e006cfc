"""The page that lists every measured case."""

from benchmarks.report.families import FAMILIES, family_of
from benchmarks.report.results import Results, table, time_text

# The titles of a row's further figures. Any other figure appears under its key.
_TITLES = {
    "scratch_mb": "scratch MB",
    "eager_host_us": "host us",
    "tflops": "TFLOP/s",
    "tb_per_s": "TB/s",
    "gb_per_s": "GB/s",
    "layer_us": "`FusedMoE` us",
    "experts_us": "`FusedMoE` from the logits, us",
    "least_busy_share": "GPU busy share, at least",
    "one_more_query": "time with one more token / time",
    "share_of_twice_the_floor_plus_8_us": "time / (2 x floor + 8 us)",
    "one_more_token": "worst step, beyond its bytes",
    "step_from_tokens": "from tokens",
    "most_times_the_floor": "worst time / floor",
    "most_at_tokens": "at tokens",
}
_NOT_SHOWN = "name", "run", "us_at_tokens", "floor_us_at_tokens"


def _cells(results: Results, name: str) -> dict[str, str]:
    row = {key: value for key, value in results.ours[name].items() if key not in _NOT_SHOWN}
    us = row.pop("us")
    if sweep := row.pop("us_at_rows", None):
        return {f"us at M={rows}": time_text(time) for rows, time in sweep.items()}
    cells = {"us": time_text(us)}
    if peer := results.peers.get(name):
        cells |= {"peer": peer["peer"], "peer us": time_text(peer["us"]), "speed-up": f"{results.speed_up(name):.2f}x"}
    if peer := results.same_run.get(name):
        gain = results.same_run_speed_up(name)
        cells["fastest peer in the same run"] = f"{peer['peer']}: {time_text(peer['us'])} us, {gain:.2f}x"
    if floor := row.pop("floor_us", None):
        cells["time / floor"] = f"{us / floor:.2f}"
    return cells | {_TITLES.get(key, key.replace("_", " ")): str(value) for key, value in row.items()}


def all_cases(results: Results) -> str:
    sections = []
    for family in FAMILIES:
        cases = {name: _cells(results, name) for name in results.ours if family_of(name) is family}
        if not cases:
            continue
        columns = list(dict.fromkeys(title for row in sorted(cases.values(), key=len, reverse=True) for title in row))
        rows = [
            [name.removeprefix(family.prefix), *(row.get(title, "") for title in columns)]
            for name, row in cases.items()
        ]
        note = f"The names start with `{family.prefix}`. {family.note}".strip() + "\n\n" if family.prefix else ""
        sections.append(f"\n## {family.title}\n\n{note}{table(['case', *columns], rows)}")
    return "".join(sections)
