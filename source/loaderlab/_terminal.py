"""What the commands share. It does not import torch."""

import sys


class CannotRun(Exception):
    """Why a command cannot do its work, in one line."""


def show(text: str) -> None:
    """Print text, also to a terminal that lacks some of its characters."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
