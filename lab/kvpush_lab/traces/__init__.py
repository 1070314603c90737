"""Loads to replay: when each request came, how long it and its answer were, and which prefixes it shared.

`requests` has the types, `files` reads public traces, and `synthetic` makes up others. `sessions` turns agents' turns
into a trace, and `text` gives each request the words that the replay and the simulator send.
"""
