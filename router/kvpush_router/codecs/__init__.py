"""One codec for each of the four APIs: `completions`, `chat`, `responses` and `messages`. `routes` gives each its path.

A codec reads the facts that the scheduler needs from a request, writes each leg's fields, and interprets the answer.
`base` defines that interface. `conversation` is shared by the three APIs whose prompt is a list of messages.
`invocations`, `one_engine` and `models` serve vLLM's lesser routes.

`parsing` runs a codec over a `body`, with `isolation` keeping tenants apart. The result is an `api_request`.
"""
