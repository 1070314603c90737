"""The kvpush command. Start at `main`.

Each subcommand imports what it needs, so that none pays for another's start-up.
"""
