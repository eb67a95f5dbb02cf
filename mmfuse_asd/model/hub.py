"""Finding a model's files in a folder or on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from mmfuse_asd.errors import InputError


def find_folder(source: str | os.PathLike[str], files: list[str], revision: str | None = None) -> Path:
    """Return the folder itself, or for a Hub id the cached folder into which these files were downloaded."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise InputError(f"{source} is a file; give the folder that holds the model's config.json")
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise InputError(f"{source} is neither a folder nor a Hub id such as owner/name")

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, revision=revision, allow_patterns=files))
    except Exception as error:  # The Hub client's errors and those of its HTTP library share no base class.
        cause = " ".join(str(error).split())
        raise InputError(f"{source} is not a folder, and the Hugging Face Hub did not provide it: {cause}") from error
