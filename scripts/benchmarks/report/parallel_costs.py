"""What a parallel DeepSeek-V3 layer should cost: one rank's measured kernels, and its bytes over assumed link rates."""

from collections.abc import Callable, Iterator

from benchmarks.report.results import Results, table

HIDDEN, EXPERTS, TOP_K, DECODED_TOKENS = 7168, 256, 8, 32
MESSAGE_BYTES, DEEPEP_ROW_BYTES, REPLY_BYTES = 7552, 7392, 2 * HIDDEN
# By the number of GPUs, the slowest link's bytes a microsecond and its share of a rank's messages.
LINKS = {8: (450e3, 7 / 8), 64: (50e3, 7 / 8), 256: (50e3, 31 / 32)}
# What a rank sends under even routing without a capacity, by the numbers of GPUs and of its tokens.
MESSAGES = {8: {32: 126, 4096: 16242}, 64: {32: 242, 4096: 30653}, 256: {32: 355, 4096: 32768}}

KernelUs = Callable[[str], float]
Lines = Iterator[list[str]]


def _times(kernel_us: float, gpus: int, num_bytes: int) -> list[str]:
    rate, share = LINKS[gpus]
    link_us = num_bytes * share / rate
    return [f"{us:,.0f}" for us in (kernel_us, link_us, round(kernel_us + link_us, -1))]


def expert_parallel(kernel_us: KernelUs) -> Lines:
    yield ["GPUs", "Tokens per rank", "Messages per rank", "Kernels, us", "Links, us", "Total, us"]
    for gpus, messages in MESSAGES.items():
        few = DECODED_TOKENS
        cases = [(str(tokens), str(tokens), count) for tokens, count in messages.items()]
        cases.insert(1, (f"{few}/capacity", f"{few}, `capacity={few}`", few * gpus))
        for case, label, count in cases:
            times = _times(kernel_us(f"expert-parallel/{gpus}x{case}"), gpus, count * (MESSAGE_BYTES + REPLY_BYTES))
            yield [str(gpus), label, f"{count:,}", *times]


def low_latency(kernel_us: KernelUs) -> Lines:
    yield ["GPUs", "Experts x rows", "`deepep_low_latency`, us", "Links, us", "Total, us"]
    rows = DECODED_TOKENS * TOP_K
    for gpus in LINKS:
        shape = f"{EXPERTS // gpus}x{rows * gpus // EXPERTS}"
        times = _times(kernel_us(f"deepep-low-latency/{shape}"), gpus, rows * (DEEPEP_ROW_BYTES + REPLY_BYTES))
        yield [str(gpus), shape, *times]


def tensor_parallel(kernel_us: KernelUs) -> Lines:
    yield ["Tokens", "Kernels, us", "Links, us", "Total, us"]
    for tokens in (128, 8192):  # An all-reduce is a reduce-scatter and an all-gather.
        yield [str(tokens), *_times(kernel_us(f"forward-fp8/DeepSeek-V3-TP8/{tokens}"), 8, 2 * tokens * REPLY_BYTES)]


TABLES = {"expert": expert_parallel, "low-latency": low_latency, "tensor": tensor_parallel}


def cost(results: Results, mode: str) -> str:
    lines = TABLES[mode]
    try:
        header, *rows = lines(lambda name: results.ours[name]["us"])
    except KeyError:  # A case has not been measured.
        return ""
    return table(header, rows)
