"""Reads MoE layers from safetensors checkpoints."""

from paddle_moe.checkpoints.layer import StoredLayer, open_layer

__all__ = ["StoredLayer", "open_layer"]
