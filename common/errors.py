"""The errors that are the user's to act on."""


class InputError(Exception):
    """Bad settings or data. The message gives the cause and the remedy, and is shown with no traceback."""


class DataRejected(Exception):
    """The data gate stopped the run. The one argument is the list of reasons."""


class RunFailed(Exception):
    """A failure that is neither the input's fault nor a bug, with a message that says all there is to say."""
