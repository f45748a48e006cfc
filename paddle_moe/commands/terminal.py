"""Keeps the text of a model, a checkpoint or an input file from driving the terminal."""

import re

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With every control code but the tab and the newline spelt out."""
    return _CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], text)
