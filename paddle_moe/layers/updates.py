"""A trainer's named float tensors on their way into a model: where each name goes, and the writes of MoE layers."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import paddle

from paddle_moe import places
from paddle_moe.backends.finite import check_all_finite
from paddle_moe.checkpoints.families import family_of, uses_bias
from paddle_moe.checkpoints.family_rows import STACKED
from paddle_moe.checks import FLOAT_TYPES, check_tensor
from paddle_moe.config import MoEConfig
from paddle_moe.layers import expert_writes
from paddle_moe.layers.moe_weights import MoeWeights

Pairs = Iterable[tuple[str, paddle.Tensor]] | Mapping[str, paddle.Tensor]


class Use(NamedTuple):
    """Where a tensor goes: the path of a layer in the model, and its role there."""

    path: str
    role: str
    detail: Any = None
    is_interleaved: bool = False  # Gate and up rows are interleaved.


# A layer's tensors, as [out, in], each with its name.
Given = list[tuple[Use, str, paddle.Tensor]]


class _Entry(NamedTuple):
    shape: list[int]  # as given
    is_transposed: bool
    uses: list[Use]


class WeightNames:
    """With `in_out`, matrices come as [in, out], as in Paddle."""

    def __init__(self, in_out: bool) -> None:
        self._in_out, self._entries = in_out, dict[str, _Entry]()

    def add(self, name: str, shape: Iterable[int], use: Use, is_matrix: bool = False) -> None:
        """A matrix's `shape` ends in [out, in]. A name may have several uses."""
        self._add(name, list(shape), use, is_matrix and self._in_out)

    def _add(self, name: str, shape: list[int], use: Use, is_transposed: bool) -> None:
        given = [*shape[:-2], *shape[:-3:-1]] if is_transposed else shape
        self._entries.setdefault(name, _Entry(given, is_transposed, [])).uses.append(use)

    def add_moe(self, prefix: str, path: str, settings: dict[str, Any], config: MoEConfig) -> None:
        """The names of the family's checkpoints, and those that `transformers` and Paddle give the same weights."""
        family = family_of(settings)
        count, hidden, width = config.num_experts, config.hidden_size, config.intermediate_size
        names: dict[str, tuple[list[int], str, Any]] = {}
        for name in family.router:
            names[name] = [count, hidden], "router", None
        for name in family.bias:
            names[name] = [count], "selection bias", uses_bias(settings)
        for gate_up, down in filter(None, (family.stacked, STACKED)):
            names[gate_up] = [count, 2 * width, hidden], "routed", (False, 0, 2 * count)
            names[down] = [count, hidden, width], "routed", (True, 0, count)
        if config.router_bias:
            names[family.router_bias] = [count], "logit bias", None
        if config.expert_bias:
            names[f"{STACKED[0]}_bias"] = [count, 2 * width], "expert bias", False
            names[f"{STACKED[1]}_bias"] = [count, hidden], "expert bias", True
        mlps = [(f"experts.{expert}", "routed", expert, width) for expert in range(count)]
        if config.shared_intermediate_size:
            mlps.append((family.shared[0], "shared", 0, config.shared_intermediate_size))
        for mlp, role, expert, own_width in mlps:
            gate, up, down = (f"{mlp}.{projection}.weight" for projection in family.projections)
            names[gate] = [own_width, hidden], role, (False, 2 * expert, 1)
            names[up] = [own_width, hidden], role, (False, 2 * expert + 1, 1)
            names[down] = [hidden, own_width], role, (True, expert, 1)
            if self._in_out:
                names[f"{mlp}.up_gate_proj.weight"] = [2 * own_width, hidden], role, (False, 2 * expert, 2)
        for name, (shape, role, detail) in names.items():
            # The family that interleaves its stacks also has them as [in, out].
            in_out = self._in_out or (family.interleaved and name in STACKED)
            use = Use(path, role, detail, family.interleaved and name.startswith(STACKED[0]))
            self._add(prefix + name, shape, use, in_out and "bias" not in role)

    def by_layer(self, pairs: Pairs) -> dict[str, Given]:
        """Checks every name, dtype, shape and value."""
        found: dict[str, Given] = collections.defaultdict(list)
        finite = {}
        for name, tensor in dict(pairs).items():
            if (entry := self._entries.get(name)) is None:
                raise ValueError(f"The model has no weight named {name!r}")
            selects = entry.uses[0].role == "selection bias"
            is_row = selects and getattr(tensor, "ndim", 1) == 2
            check_tensor(name, tensor, FLOAT_TYPES, [1, *entry.shape] if is_row else entry.shape)
            tensor = tensor if tensor.stop_gradient else tensor.detach()
            finite[name] = _without_infinities(tensor) if selects else tensor
            tensor = tensor.mT if entry.is_transposed else tensor
            for use in entry.uses:
                found[use.path].append((use, name, tensor))
        check_all_finite(finite)
        return found


def _without_infinities(bias: paddle.Tensor) -> paddle.Tensor:
    """A selection bias may be infinite: it then excludes an expert, or always chooses it."""
    with places.as_default(bias.place):
        return bias.astype("float32").clip(-1, 1)


def write_moe(layer: MoeWeights, given: Given) -> None:
    """The layer's device must be the default one. The caller waits for it afterwards."""
    stacks: dict[str, tuple[list, list, list]] = collections.defaultdict(lambda: ([], [], []))
    for use, _, tensor in given:
        tensor = _gate_first(tensor) if use.is_interleaved else tensor
        if use.role == "router":
            expert_writes.write_router(layer, here(tensor))
        elif use.role == "selection bias":
            if use.detail:
                expert_writes.write_selection_bias(layer, here(tensor))
        elif use.role == "logit bias":
            expert_writes.write_logit_bias(layer, here(tensor))
        elif use.role == "expert bias":
            stacks["routed"][2].append((use.detail, here(tensor)))
        else:
            is_down, first, count = use.detail
            stacks[use.role][is_down].append(expert_writes.Matrices(first, count, tensor))
    for role, (gate_up, down, biases) in stacks.items():
        expert_writes.write_experts(layer, role == "shared", gate_up, down, biases)


def _gate_first(stack: paddle.Tensor) -> paddle.Tensor:
    """Reorder a tensor whose second axis interleaves gate and up, so that gate comes first."""
    with places.as_default(places.place_of(stack)):
        pairs = stack.reshape([len(stack), stack.shape[1] // 2, 2, -1])
        return pairs.transpose([0, 2, 1, 3]).contiguous().reshape(stack.shape)


def here(tensor: paddle.Tensor) -> paddle.Tensor:
    place = places.default_place()
    # An update has hundreds of tensors, and Paddle takes about 20 us to find that one need not move.
    return tensor if tensor._place_str == str(place) else places.moved(tensor, place)
