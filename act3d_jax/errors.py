"""The error that a command prints as one message, without a traceback."""


class Act3dError(Exception):
    """Bad input, or an outside service that failed. The message names the cause and, if known, the fix."""
