"""Errors that the user can act on, as opposed to bugs."""


class InputError(Exception):
    """Bad settings or data. The message gives the cause and the remedy, and is shown with no traceback."""


class DataRejected(Exception):
    """The data gate stopped the run. Its only argument is the list of reasons."""


class RunFailed(Exception):
    """A failure caused neither by the input nor by a bug. The message is shown with no traceback."""
