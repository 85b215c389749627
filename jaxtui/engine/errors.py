"""The error that the user gets for a request that cannot be met."""


class CommandError(Exception):
    """A command was used wrongly, or not at a stop where it works. The message says the fix."""
