"""One of the processes that tests/models/test_split.py launches. It imports no PyTorch, and writes down its results."""

import pickle
import sys
import traceback
from pathlib import Path

import paddle
import paddle.distributed as dist
import safetensors.paddle

from paddle_moe import CausalLM

IDS = [(7 * at * at + at) % 200 for at in range(71)]
PROMPTS = [IDS[:1], IDS[:70], IDS[5:10]]


def refusal(call):
    try:
        call()
    except (RuntimeError, ValueError) as error:
        return str(error)


def results_of(folder, parallel, is_last):
    results = {
        name: CausalLM.from_pretrained(folder / name, parallel=parallel)(IDS).numpy()
        for name in ("ernie", "granite", "deepseek-v3", "gpt-oss")
    }
    paddle.seed(dist.get_rank())  # The first rank's must count.
    model = CausalLM.from_pretrained(folder / "smooth", parallel=parallel, step_tokens=50)
    completions = model.generate(PROMPTS, [9, 4, 6], temperature=1.0, logprobs=True, n=2, repetition_penalty=1.2)
    results["answers"] = [(each.prompt_token_ids, each.token_ids, each.logprobs) for each in completions]
    results["other prompts"] = refusal(lambda: model.generate([[1, 2 + is_last]]))
    results["other options"] = refusal(
        lambda: CausalLM.from_pretrained(folder / "smooth", parallel=parallel, max_batch=1 + is_last)
    )
    updated, fresh = (
        CausalLM.from_pretrained(folder / name, "int8", "fp8", parallel=parallel) for name in ("ernie", "ernie-1")
    )
    updated.load_weights(safetensors.paddle.load_file(folder / "ernie-1/model.safetensors"))
    results["updated"], results["fresh"] = updated(IDS).numpy(), fresh(IDS).numpy()
    blank, saved = CausalLM.from_config(folder / "ernie", "int8", "fp8", parallel=parallel), str(folder / parallel)
    results["plain state dict"] = refusal(lambda: dist.save_state_dict(fresh.decoder.layers[0].state_dict(), saved))
    dist.save_state_dict(fresh.sharded_state_dict(), saved, save_replicas=True)  # Paddle shares copies only on GPUs.
    dist.barrier()
    dist.load_state_dict(blank.sharded_state_dict(), saved)
    results["restored"] = blank(IDS).numpy()
    results["weights"] = sum(int(each.size) for layer in model.decoder.layers for each in layer.buffers())
    return results


if __name__ == "__main__":
    folder, _ = Path(sys.argv[1]), dist.init_parallel_env()
    rank, is_last = dist.get_rank(), dist.get_rank() == dist.get_world_size() - 1
    try:
        results = {parallel: results_of(folder, parallel, is_last) for parallel in ("tensor", "expert")}
    except BaseException:  # The launcher shows only the first process's output.
        (folder / f"failure{rank}.txt").write_text(traceback.format_exc())
        raise
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))
    dist.barrier()
