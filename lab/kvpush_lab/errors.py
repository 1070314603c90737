class LabError(Exception):
    """Something that the lab could not do. The message is for the user."""


class UnsupportedMachine(LabError):
    """This machine lacks something that a tier needs, such as root."""
