"""The handoff protocol, as two state machines with no I/O.

    decode                                prefill
      │ ── Want(prompt) ───────────────────► │   repeated; it renews the lease
      │ ◄─────────────────── Offer(ticket) ─ │   only for the very same prompt
      │ ── Register(ticket, blocks) ───────► │   repeated; from here on, a write may come
      │ ◄═══════════════ NIXL writes ═══════ │   one for each chunk, while the next is computed
      │ ◄─────────────── Advancing(ticket) ─ │   while they make progress; it renews decode's deadline
      │ ── Cancel(ticket) ─────────────────► │   repeated until it is confirmed
      │ ◄───────── Closed(ticket, outcome) ─ │   no write is running, and none will start

Decode repeats whatever its state calls for and prefill answers, so loss, delay and duplication only cost time. A ticket
is good for one handoff, which makes a Register that arrives after its Cancel harmless however late it is. Decode reuses
a registered block only after every write has landed, after Closed for its ticket, or once the process is known to be
gone. No timeout ever frees one.

A handoff is stalled when its writes have made no progress for a while, whatever their size or age. Its blocks then
count as quarantined, and prefill starts no new write to that peer, except for a trial now and then.
"""
