"""The one failure of a write that is not the API server's."""


class NameTaken(Exception):
    """An object has the name that a child needs, and does not belong to the resource."""
