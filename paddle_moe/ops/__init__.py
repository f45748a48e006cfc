"""Operators under the names that FastDeploy, DeepGEMM and FlashAttention give them."""
