"""What the tests share. There is no test here."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
