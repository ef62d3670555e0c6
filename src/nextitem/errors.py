"""The one exception that the command line shows without a traceback."""


class UserError(Exception):
    """An error that the user can correct. The message names the cause and the remedy."""
