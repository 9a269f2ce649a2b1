class CommandError(Exception):
    """A problem that the user can fix. The command prints it as one line and exits."""


class UsageError(CommandError):
    """A bad flag or environment variable."""
