"""Finds the cheapest layout that serves a load within its objectives. It does no I/O.

`kinds` lists the engines that could be used. It takes what it can from running engines, by `measured`, and the rest
from the `model_shape`, by `estimated`. `arithmetic` picks a few families of layouts from those. `search` runs each in
the simulator, and `advice` turns the best into a resource.
"""
