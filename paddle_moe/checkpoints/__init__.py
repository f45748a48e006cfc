"""Reads MoE layers from safetensors checkpoints."""

from paddle_moe.checkpoints.files import CheckpointFiles
from paddle_moe.checkpoints.layer import StoredLayer, open_layer

__all__ = ["CheckpointFiles", "StoredLayer", "open_layer"]
