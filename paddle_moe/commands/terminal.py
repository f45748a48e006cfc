"""What the commands show on a terminal."""

import re

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control codes other than tab and newline, so that a model or a file cannot drive the terminal."""
    return _CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], text)


def progress_bar(console: Console) -> Progress:
    """A bar that goes away when the work ends, and leaves nothing in a log."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
