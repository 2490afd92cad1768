"""The one error that is the user's to fix."""


class InputError(Exception):
    """Bad settings or data. The message gives the cause and the remedy, and is shown with no traceback."""
