"""The handoff protocol: how one prompt's KV gets from a prefill endpoint into the right blocks of a decode endpoint.

It is two state machines with no I/O, `prefill.PrefillSide` and `decode.DecodeSide`. They exchange `messages` over the
side channel, and ask the engine to carry out `effects`.

    decode                                prefill
      │ ── Want(prompt) ───────────────────► │   repeated; it renews prefill's lease on the KV
      │ ◄─────────────────── Offer(ticket) ─ │   only if prefill has the very same prompt
      │ ── Register(ticket, blocks) ───────► │   repeated; from here on, a write may come
      │ ◄═══════════════ NIXL writes ═══════ │   one for each chunk, while the next is computed
      │ ◄─────────────── Advancing(ticket) ─ │   while they make progress; it renews decode's deadline
      │ ◄────────── Cached(ticket, counts) ─ │   ahead of the last write, for the answer's usage
      │ ◄─────── FirstToken(ticket, token) ─ │   with the last write, so that the answer can start before it lands
      │ ── Cancel(ticket) ─────────────────► │   only if decode gives up; repeated until Closed comes
      │ ◄───────── Closed(ticket, outcome) ─ │   no write is running, and none will start

The same handoff also `moves` a cached prefix between any two endpoints.

The safety rule: a block is never reused while a write may still touch it. A write goes straight into decode's memory,
so one that landed in a reused block would corrupt another request's answer. Once decode has registered a block, it
reuses that block only after one of three proofs:

1. Every write has landed.
2. Prefill has sent Closed for that ticket.
3. The prefill process is known to be gone, in every pod that it spans (see `peers`).

A timeout is never proof. Blocks whose request has ended with no proof yet are in quarantine.

Decode drives all retries, by repeating the message that its state calls for. So a lost, late or duplicated message
costs time and nothing else. A ticket is good for one handoff, which makes a Register harmless however long after its
Cancel it arrives.

A handoff is stalled when its writes have made no progress for a while, whatever their size or age. Its source blocks
then count as quarantined too, and prefill starts no new write to that peer, except for an occasional trial.
"""
