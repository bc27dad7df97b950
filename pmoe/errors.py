"""The one exception that reaches users as a message, with no traceback."""


class UserError(Exception):
    """Something that the user can put right. The text names the cause and the remedy."""
