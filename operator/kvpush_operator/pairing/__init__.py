"""Turns push counters into a pairing plan. It does no I/O. Start at `planner`, which runs these stages:

    counters         turn each scrape into what has happened since the last one.
    history          keeps each pair's recent pushes, and `sequential_test` finds the pairs that have changed.
    paths            does the same for all the pairs between two nodes together.
    costs            decides whether a layer, an endpoint or a link is to blame.
    peers            chooses which pairs exist, and `weights` shares the traffic among them.
    publishing       decides when the plan is worth writing, and `findings` puts it into words.

Only the endpoints of one `pool` can pair, and a `pool_planner` runs the middle stages for each pool.
"""
