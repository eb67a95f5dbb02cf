"""The error that users can fix."""


class InputError(ValueError):
    """A file or setting cannot be used. The message names it and the cause; the command line prints it as one line."""
