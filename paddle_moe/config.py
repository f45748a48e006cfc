"""The shape and the routing rule of an MoE layer."""

import math
from dataclasses import dataclass

from paddle_moe.activation import Activation, ActivationKind
from paddle_moe.checks import MAX_EXPERTS, MAX_TOP_K, check_choice, check_int, check_positive

WIDTH_MULTIPLE = 16
MAX_WIDTH = 65536
MAX_GROUPS = 32
SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")  # as the kernels number them


@dataclass(frozen=True)
class MoEConfig:
    """Describes `y = sum of weight * expert(x) over the chosen experts + shared(x)`, each expert a SwiGLU MLP.

    Attributes:
        hidden_size: The width of a token.
        intermediate_size: The width inside a routed expert.
        num_experts: How many routed experts there are.
        top_k: How many of them a token takes.
        scoring: "softmax", "sigmoid" or "sqrtsoftplus" turns the router's logits into scores.
        renormalize: Whether the chosen scores are divided by their sum.
        num_groups: Equal runs of experts, ranked as `group_scoring` says.
        top_groups: How many of those groups a token chooses from.
        routed_scaling_factor: Multiplies the routed experts' weights, and not the shared expert.
        shared_intermediate_size: The width inside the shared expert, or 0 for none. Add up the widths of several.
        swiglu_limit: Caps the gate from above and the up projection on both sides.
        group_scoring: A group's score is the sum of its "best_two" scores, or its "best" alone.
        hidden_act: "swiglu", or gpt-oss's "swiglu_oai": `(up + 1) * gate * sigmoid(1.702 * gate)`.
        router_bias: Whether the router's logits have a bias.
        expert_bias: Whether the routed experts' products have biases.
        shared_gate: Whether the shared expert is weighted by the sigmoid of a logit of its own.
        hash_vocab_size: If it is not 0, this is a hash layer: a table with a row for each of so many token ids names
            the experts, and the scores only weigh them.
    """

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    num_groups: int = 1
    top_groups: int = 1
    routed_scaling_factor: float = 1.0
    shared_intermediate_size: int = 0
    swiglu_limit: float | None = None
    group_scoring: str = "best_two"
    hidden_act: str = "swiglu"
    router_bias: bool = False
    expert_bias: bool = False
    shared_gate: bool = False
    hash_vocab_size: int = 0

    def __post_init__(self) -> None:
        check_int("hidden_size", self.hidden_size, WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE)
        check_int("intermediate_size", self.intermediate_size, WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE)
        check_int("shared_intermediate_size", self.shared_intermediate_size, 0, MAX_WIDTH, WIDTH_MULTIPLE)
        check_int("num_experts", self.num_experts, 1, MAX_EXPERTS)
        check_int("num_groups", self.num_groups, 1, min(MAX_GROUPS, max(self.num_experts // 2, 1)))
        if self.num_experts % self.num_groups:
            raise ValueError(f"num_groups must divide num_experts ({self.num_experts}), not {self.num_groups}")
        check_int("top_groups", self.top_groups, 1, self.num_groups)
        check_int("top_k", self.top_k, 1, min(MAX_TOP_K, self.num_experts // self.num_groups * self.top_groups))
        check_choice("scoring", self.scoring, SCORINGS)
        check_choice("group_scoring", self.group_scoring, ("best_two", "best"))
        check_choice("hidden_act", self.hidden_act, [kind.name.lower() for kind in ActivationKind])
        for name in ("renormalize", "router_bias", "expert_bias", "shared_gate"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if self.shared_gate and not self.shared_intermediate_size:
            raise ValueError("shared_gate must be False, as shared_intermediate_size is 0")
        check_int("hash_vocab_size", self.hash_vocab_size, 0)
        if self.hash_vocab_size and self.num_groups > 1:
            raise ValueError(f"num_groups must be 1 in a hash layer, whose table chooses, not {self.num_groups}")
        check_positive("routed_scaling_factor", self.routed_scaling_factor)
        if self.swiglu_limit is not None:
            check_positive("swiglu_limit", self.swiglu_limit)

    @property
    def activation(self) -> Activation:
        return Activation(ActivationKind[self.hidden_act.upper()], float(self.swiglu_limit or math.inf))
