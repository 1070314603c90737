"""Gets a pod the files that it needs, and offers them to its peers.

Before vLLM starts, the launcher has `copier` take the weights and the compile caches from engines that have them. Each
pod also runs `server`, a process of its own at the lowest priority. That offers the files in its `listing`, fetches the
pod's `adapters`, and says how far its start has got.
"""
