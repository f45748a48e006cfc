"""Adapters for other programs. Nothing here is imported until one of them asks for it."""
