"""Decides how many engines each role should have. It does no I/O and reads no clock, so a simulation can drive it.

Start at `autoscaler`. Every few seconds it is given what the routers and engines report, and goes through these:

1. `samples` turns those reports into the load that was *offered*, whether or not it was served.
2. `capacity` says how much of that load one engine can take, within its cache and the objectives.
3. `needs` forecasts the engines that each role will need by the time a new one could have started.
4. `counts` turns the needs into counts that do not flap, and that keep within the limits and the budget.

No latency is measured and fed back. So a count never creeps up after an objective that it cannot reach, and nothing
waits for an engine that has yet to start. `sleep` stops an idle model, and `measured` sums up the last minute.
"""
