"""Raises the process's limit on open files, whose default of 1,024 is too few for a server with many connections."""

import resource


def allow_most_open_files() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if most != resource.RLIM_INFINITY:  # which macOS reports, and then refuses
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
