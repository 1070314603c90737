"""The data path of one rank: how writes get from a prefill rank's cache into decode's. It imports no vLLM.

All of a rank's peers share one NIXL agent, one progress thread and one send queue. These rules keep a bad peer from
delaying the others, and follow from how NIXL's LIBFABRIC backend works.

- One thread at a time owns the agent, so NIXL needs no lock. The two calls that wait on a peer, fetching its metadata
  and awaiting its handshake, each get a thread of their own. No write goes to a peer that has not answered on every
  rail (`connections`, `first_reads`).
- A write is posted in slices (`slices`) of large pieces (`descriptors`), and a peer may take only a quarter of the room
  in the send queue (`link`). NIXL retries for ever when that is full. Each slice that lands also shows that the write
  makes progress.
- A transfer's handle is polled until NIXL says that it has ended, and is otherwise kept for good. Releasing it would
  not stop the write, whose completion would then use freed memory.
- A failed write does not close the connection. A peer that still knows us never answers a second handshake, and each
  handshake takes one of a process's 255 peer slots for good.

The engine core sends its orders straight to the owning thread, and gets the results straight back (`rank_channel`). So
neither waits for an engine step, which can take many seconds.
"""
