class CapacityError(Exception):
    """A load or a model cannot be read, measured or served. The message is for the user."""
