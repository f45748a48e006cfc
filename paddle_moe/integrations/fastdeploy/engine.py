"""What the plug-in's parts need of FastDeploy as a whole: its switches, its log and its modules."""

from collections.abc import Callable
from typing import Any


class Engine:
    def __init__(self, envs: Any, log: Callable[[str], None], module: Callable[[str], Any]) -> None:
        self.envs, self.module = envs, module
        self._log = log
        self._logged: set[str] = set()

    def is_set(self, switch: str) -> bool:
        """Older releases lack some switches, and some releases leave one as text."""
        return getattr(self.envs, switch, False) not in (False, "0")

    def hands_over(self, part: str) -> None:
        self._log_once(f"paddle_moe runs the {part}.")

    def keeps(self, part: str, reason: str) -> None:
        self._log_once(f"paddle_moe leaves the {part} to FastDeploy: {reason}.")

    def _log_once(self, line: str) -> None:
        if line not in self._logged:
            self._logged.add(line)
            self._log(line)


def first_reason(*obstacles: tuple[object, str]) -> str | None:
    """The text of the first (condition, text) that holds."""
    return next((text for holds, text in obstacles if holds), None)
