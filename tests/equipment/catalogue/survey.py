"""Calls that between them launch every kernel of the library. Each is an entry's name, a seed and fixed picks."""

import itertools

from tests.equipment.catalogue import names
from tests.equipment.catalogue.backends import GPU_BACKENDS

SEEDS = 8
HALVES = ["bfloat16", "float16"]


def each_of(name, **options):
    """A call for every combination of the picks that are lists."""
    lists = [value if isinstance(value, list) else [value] for value in options.values()]
    return [(name, 0, dict(zip(options, values, strict=True))) for values in itertools.product(*lists)]


ALL_OF_20 = {"experts": 20, "top_k": 20, "num_groups": 1, "dtype": HALVES}
CACHES = {"paged": True, "window": (-1, -1), "head_dim": [64, 128, 256], "fp8_cache": [False, True], "dtype": HALVES}
CACHES |= {"kv_heads": 1, "group": 2, "splits": 0}
ROTATED_INSIDE = {"head_dim": [64, 128], "fp8_cache": [False, True], "dtype": HALVES}
EXPERTS = [64, 128, 256, 512, 1024]
ONE_DEEP_EXPERT = {"experts": 1, "hidden": 1152, "intermediate": 128}
FOUR_BITS = "nvfp4", "mxfp4", "int4"
STRADDLING = {"groups": 8, "width": 320, "hidden": 1152, "packed_weight_scales": False}
ONE_TOKEN = {"tokens": 1, "dtype": "bfloat16", "num_groups": 1, "shared": 0}
IN_SLABS = {"hidden": 1024, "intermediate": 256, "experts": 8, "top_k": 1, "num_groups": 1, "shared": 18 * 256}
# Calls that reach kernels which the seeds seldom do.
RARE = [
    *each_of("per_token_quant", hidden=[77, 256], dtype=HALVES, ue8m0=[False, True]),
    *each_of("masked_per_token_quant", dtype=HALVES, ue8m0=[False, True]),
    *each_of("fused_mask_swiglu_fp8_quant", dtype=HALVES, ue8m0=[False, True]),
    *each_of("ep_moe_expert_combine", tokens=[9, 9000], experts=2, hidden=8, dtype=HALVES, bias=[False, True]),
    *each_of("moe_topk_select", tokens=4096, experts=[64, 128], top_k=8),
    *each_of("moe_topk_select", tokens=9, experts=EXPERTS),
    *each_of("count_tokens_per_expert_func", tokens=9000, experts=8, top_k=8),
    *each_of("noaux_tc", tokens=9, experts=EXPERTS),
    *each_of("fp8_gemm_nt-auto", tokens=[9, 700, 1000, 2000], columns=520, hidden=400),
    *each_of("fp8_experts-auto", tokens=[1, 20, 300], groups=2, top_k=2, width=192, packed_weight_scales=False),
    *each_of("FusedMoE.route-auto", tokens=[300, 1100], experts=EXPERTS[:3], hidden=16),
    *each_of("FusedMoE.route-auto", tokens=9, experts=EXPERTS[3:], hidden=16),
    *(
        call
        for name in ("fp8", "fp8_channel")
        for call in each_of(f"FusedMoE.experts-{name}-auto", tokens=2, hidden=768, intermediate=[256, 384], **ALL_OF_20)
    ),
    *(
        call
        for name in FOUR_BITS
        for call in each_of(f"FusedMoE.experts-{name}-auto", tokens=2, hidden=512, intermediate=128, **ALL_OF_20)
    ),
    # With one token, gate and up choose the experts themselves.
    *(
        call
        for name in names("gpu", lambda entry: entry.name.startswith("FusedMoE-"))
        for call in each_of(name, hidden=144, experts=4, top_k=4, intermediate=128, **ONE_TOKEN)
    ),
    *(
        each_of(f"FusedMoE-{name}-auto", hidden=1152, experts=8, top_k=8, intermediate=768, **ONE_TOKEN)[0]
        for name in ("fp8", "fp8_channel")
    ),
    *(
        each_of(f"FusedMoE-{name}-auto", hidden=2048, experts=8, top_k=8, intermediate=1408, **ONE_TOKEN)[0]
        for name in FOUR_BITS
    ),
    *each_of("FusedMoE.options-mxfp4-auto", tokens=9, experts=EXPERTS[1:], hidden=16, router_bias=True),
    *each_of("fp8_experts-auto", tokens=2, top_k=8, **STRADDLING),
    *each_of("fp8_experts-auto", tokens=40, top_k=1, **STRADDLING),
    *each_of("Linear-fp8-auto", tokens=[1, 2, 4, 8], hidden=[128, 2880], dtype="bfloat16"),
    *each_of("flash_attn_with_kvcache-auto", tokens=1, spare_keys=[0, 9000], **CACHES),
    *each_of("PagedAttention-auto", tokens=1, spare_keys=0, invariant=False, **ROTATED_INSIDE),
    *each_of("flash_attn_with_kvcache-portable", tokens=69, **CACHES | {"splits": 1}),
    *each_of("flash_attn_with_kvcache-auto", tokens=69, **CACHES | {"splits": 1, "fp8_cache": False}),
    *each_of(
        "flash_attn_with_kvcache-auto", tokens=160, groups=1, **CACHES | {"splits": 1, "fp8_cache": True, "group": 32}
    ),
    *(
        call
        for backend in GPU_BACKENDS
        for call in each_of(f"LatentAttention-{backend}", tokens=[70, 260], heads=1, invariant=False, dtype=HALVES)
    ),
    *(
        call
        for name in names("gpu", lambda entry: entry.name.startswith("FusedMoE.experts"))
        for call in each_of(name, tokens=1, experts=2, hidden=144, intermediate=128, dtype=HALVES)
    ),
]
# These always run: they go round the rings of stages, so that a stage is written after it has been read.
DEEP = [
    *each_of(
        "flash_attn_varlen_func-auto",
        tokens=69,
        sequences=1,
        keys=600,
        invariant=[False, True],
        **CACHES | {"dtype": "float16"},
    ),
    *each_of("flash_mla_with_kvcache-auto", tokens=2, groups=1, keys=600, invariant=[False, True]),
    *each_of("FusedMoE.experts-fp8-auto", tokens=[40, 900], **ONE_DEEP_EXPERT),
    *(each_of(f"FusedMoE.experts-{name}-auto", tokens=40, **ONE_DEEP_EXPERT)[0] for name in ("bf16", "int8", "nvfp4")),
    *each_of("FusedMoE-fp8_channel-auto", tokens=1500, **IN_SLABS),
    *each_of("FusedMoE.experts-bf16-auto", tokens=300, **ONE_DEEP_EXPERT),
    *each_of("m_grouped_fp8_gemm_nt_masked-auto", groups=2, tokens=300, hidden=1152, expected=[9, 5000], ue8m0=True),
    *each_of("fp8_gemm_nt-auto", tokens=[9, 100], columns=136, hidden=7168),
    *each_of("moe_expert_ffn", tokens=40, **ONE_DEEP_EXPERT),
    *each_of("cutlass_moe_fp4-auto", tokens=40, **ONE_DEEP_EXPERT),
    *each_of("top_k_top_p_sampling", tokens=[2, 140], vocab=33001, spread=0.1),
]


def survey_calls(prefixes=("",), seeds=SEEDS):
    calls = DEEP + RARE + [(name, seed, {}) for name in names("gpu") for seed in range(seeds)]
    return [call for call in calls if call[0].startswith(tuple(prefixes))]
