"""Fast Mixture-of-Experts layers and CUDA operators for PaddlePaddle."""

from paddle_moe.version import VERSION as __version__

__all__ = ["__version__"]
