"""From push counters to a pairing plan, with no I/O.

`counters` turns scrapes into samples, `estimates` fits each pair, and `costs` decides which differences are real.
`support` picks the pairs that may exist, `transport` weighs them, and `planner` runs it all and says what changed.
"""
