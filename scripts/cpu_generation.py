"""Time generation on the CPU beside `transformers` in float32. Both get OMP_NUM_THREADS threads (default: 1)."""

import argparse
import logging
import os
import statistics
import time
from collections.abc import Callable

import paddle
import torch
import transformers
from perplexity import GRANITE

from paddle_moe import CausalLM

PROMPT, FEW, MANY, ROUNDS = list(range(1000, 1064)), 1, 33, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE, help="(default: %(default)s)")
    args, threads = parser.parse_args(), int(os.environ.get("OMP_NUM_THREADS", "1"))
    logging.getLogger().setLevel(logging.WARNING)
    torch.set_num_threads(threads)
    paddle.set_device("cpu")
    ours = CausalLM.from_pretrained(args.model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 0}
    calls: dict[str, Callable[[int], object]] = {
        "transformers": lambda n: theirs.generate(
            torch.tensor([PROMPT]), max_new_tokens=n, min_new_tokens=n, **sampling
        ),
        "paddle_moe": lambda n: ours.generate([PROMPT], n, ignore_eos=True),
    }
    clock = time.process_time if threads == 1 else time.perf_counter  # Other programs disturb CPU time less.
    laps: dict[tuple[str, int], list[float]] = {(name, count): [] for name in calls for count in (FEW, MANY)}
    for _ in range(ROUNDS):
        for (name, count), own in laps.items():
            start = clock()
            calls[name](count)
            own.append(clock() - start)
    for name in calls:
        few, many = (statistics.median(laps[name, count]) * 1e3 for count in (FEW, MANY))
        print(f"{name}: {few:.0f} ms for a prompt of {len(PROMPT)}, then {(many - few) / (MANY - FEW):.1f} ms a token")


if __name__ == "__main__":
    main()
