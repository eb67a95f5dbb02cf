"""Writing safely: files and folders that appear whole or not at all, and text that stays text."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path at which to make a file or a folder, and move that to ``path`` if the block succeeds.

    The yielded path has the same name as ``path`` and does not exist yet. A file replaces a file, and a folder a
    folder with all that it holds: the caller decides whether that is allowed.
    """
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=target.parent))
    new, old = scratch / "new" / target.name, scratch / "old"
    try:
        new.parent.mkdir()
        yield new
        if new.is_dir() and target.is_dir():
            target.rename(old)  # No system call replaces a folder that has files in it.
        new.replace(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(scratch, ignore_errors=True)


def spreadsheet_safe(text: str) -> str:
    """Keep a spreadsheet from running text as a formula. Many of AVA's ids start with a harmless minus."""
    return f"'{text}" if re.match(r"\s*[=+@-]", text) and not re.fullmatch(r"-[\w:.-]*", text) else text
