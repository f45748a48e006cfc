"""Reads MoE layers and linear weights from safetensors checkpoints."""

from paddle_moe.checkpoints.files import CheckpointFiles
from paddle_moe.checkpoints.layer import StoredLayer, open_layer
from paddle_moe.checkpoints.linear import read_linear
from paddle_moe.checkpoints.matrix import Matrix

__all__ = ["CheckpointFiles", "Matrix", "StoredLayer", "open_layer", "read_linear"]
