"""`kvpush verify`: checks on the user's own hardware that split answers equal unsplit ones, and times each pair.

It plays the router itself, so that it can choose the pair. It has one prompt under way at a time, and gives each a
cache salt of its own, so it is safe beside users' requests and can neither read nor poison their cached prefixes.
"""
