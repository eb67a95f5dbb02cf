"""What the commands print."""

import sys


def print_error(error: Exception | str) -> None:
    """Print an error as one line of plain text."""
    print("error:", *str(error).splitlines(), file=sys.stderr)
