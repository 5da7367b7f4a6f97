"""The error that a command prints as one message, without a traceback."""


class Act3dError(Exception):
    """Bad input, or an outside service that failed. The message names the cause and, if known, the fix."""


class SharedError(Act3dError):
    """Raised on every host at the same point, so that they can shut down together."""


class Preempted(SharedError):
    """The run has saved and stopped, as a notice asked it to."""
