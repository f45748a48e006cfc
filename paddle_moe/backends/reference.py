"""Plain Paddle ops, on any device."""

import functools

from paddle_moe.dispatch import call_reference
from paddle_moe.reference import moe

route = functools.partial(call_reference, moe.route)
experts = functools.partial(call_reference, moe.experts)
forward = functools.partial(call_reference, moe.forward)
