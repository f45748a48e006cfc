"""What each family of GPU cases measures, in the order and the words of the generated pages."""

from typing import NamedTuple


class Family(NamedTuple):
    prefix: str
    title: str
    note: str = ""


def _experts(weight_format: str) -> Family:
    return Family(f"layer-{weight_format}/", f"Experts in `{weight_format}`", "A case is `model/tokens`.")


_EXTEND = "A case is `heads-KV heads/[sequences x]new tokens+cached tokens`."

# A case belongs to the first family whose prefix it has.
FAMILIES = (
    Family("model/", "Whole models in FP8", "A case is `model/decode/batch size` or `model/prefill/prompt length`."),
    Family(
        "model-",
        "Whole models in other settings",
        "`32k` decodes with 32768 tokens of context, and `mixed` is one job of 1000 requests of mixed lengths. `update`"
        " is `load_weights` for the whole model, and `load` reads four layers from the page cache. The other cases"
        " name the experts' format.",
    ),
    _experts("fp8"),
    _experts("fp8_channel"),
    _experts("nvfp4"),
    _experts("mxfp4"),
    _experts("int4"),
    _experts("int8"),
    Family("layer-bf12/", "Experts in `bf12`, against others in bf16", "A case is `model/tokens`."),
    _experts("bf16"),
    Family("forward-fp8/", "The whole MoE layer in FP8", "These cases include the router and the shared expert."),
    Family(
        "skewed-fp8/",
        "FP8 experts with uneven routing",
        "One expert gets four times the mean load, or all tokens choose the same experts.",
    ),
    Family("untuned-fp8/", "FP8 experts of shapes that no kernel was tuned for", "A case is `model/tokens`."),
    Family(
        "layer-sweep/",
        "Experts: from 1 to about 4096 tokens",
        "A case is `format/model/routing`. The time is the geometric mean over [the sweep](README.md#the-layer-sweep)."
        " The worst step is the factor by which one more token changes the time, and the worst ratio to the floor is"
        " from 16 tokens on.",
    ),
    Family("long-fp8/", "FP8 experts in very large batches", "A case is `model/tokens`."),
    Family("portable-", "The `portable` backend", "A case is `format/model/tokens`, timed on the H100."),
    Family(
        "blackwell-",
        "Shapes for comparison with Blackwell",
        "These were timed on the H100. They are the shape of SGLang's NVFP4 benchmark for the B200, and DeepSeek's,"
        " which swaps its two widths. A case is `format/experts-hidden-intermediate/tokens`.",
    ),
    Family("linear/", "`Linear`", "A case is `outputs x inputs/format`, and `cublas` is PyTorch's bf16 matmul."),
    Family("gemm/", "FP8 GEMMs", "These call `ops.deep_gemm`. A case is `kind/groups x M x N x K`."),
    Family("ops/", "Quantisation, routing and permutation", "These are the operators that have FastDeploy's names."),
    Family(
        "attention/",
        "Attention: prefill and decode",
        "A case is `batch x length`. Attention is causal and in bf16, with 32 heads of 128 and 8 KV heads.",
    ),
    Family("attention-extend/", "Attention: few new tokens per sequence", _EXTEND),
    Family("attention-extra/", "Attention: FP8 caches, uneven batches and the layer"),
    Family("attention-mixes/", "Attention: mixed batches, wide heads and batch invariance", _EXTEND),
    Family(
        "attention-sweep/",
        "Attention: from 1 to 1024 new tokens",
        "A case is `heads-KV heads/cached tokens`, alone or beside 31 decoding sequences. The time is the geometric"
        " mean over the sweep, and each ratio is the worst one in it.",
    ),
    Family("latent/", "Latent attention", "A case is `kind/heads/sequences x new tokens+cached tokens`."),
    Family("sampling/", "Top-p sampling", "A case is `batch x vocabulary/top_p`."),
    Family("sampling-extra/", "Sampling with other limits and distributions"),
    Family(
        "untuned-ops/",
        "Other operators and layers",
        "A case is `name/tokens`, at sizes that no kernel was tuned for: 24 experts of 3072 x 1280 with top-4 routing,"
        " and a vocabulary of 50257. The floor moves each input and output once, and is at least the 1.3 us that an"
        " almost empty kernel takes.",
    ),
    Family(
        "plug-in/",
        "The FastDeploy plug-in's experts",
        "The plug-in gets the router's logits and tensors in FastDeploy's layout. Beside it, `FusedMoE` runs the same"
        " weights, once with its router and once from the same logits.",
    ),
    Family("deepep-", "Experts on DeepEP's layouts", "These time one rank of DeepSeek-V3, without communication."),
    Family(
        "expert-parallel/",
        "One rank under expert parallelism",
        "A case is `ranks x tokens per rank` of DeepSeek-V3, without communication.",
    ),
    Family("card/", "The card's memory bandwidth", "This is PyTorch's sum over 4.3 GB."),
    Family("", "Other cases"),
)


def family_of(name: str) -> Family:
    return next(family for family in FAMILIES if name.startswith(family.prefix))
