"""The kvpush command. Each subcommand imports what it needs, so that none pays for another's start-up."""
