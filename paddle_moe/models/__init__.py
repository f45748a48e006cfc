"""Whole models, made of the public layers and ops, and the runner that gets tokens out of them."""
