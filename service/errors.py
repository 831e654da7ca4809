class UserError(Exception):
    """Something that the user can put right. The command prints it as one line."""
