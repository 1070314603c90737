"""Runs an engine that takes more than one `vllm serve`: one with several endpoints, or with several pods.

vLLM's ranks wait for each other in every step, so none can work once another is gone. Yet a survivor goes on answering
`/health` with 200. So in each pod the launcher stays on as a supervisor, and the supervisors act as one:

1. **Start.** Each connects to the one in the engine's first pod. No vLLM starts until all have met.
2. **Ready.** Twice a second each reports on its own servers, and the first sends the group's status back. A pod is
   ready only while every server of every pod is well.
3. **Drain.** SIGTERM to any pod drains the servers of all. The headless ones stay until the last request has ended.
4. **Restart.** When a server ends, or a pod hangs up or stays silent, every supervisor exits. The kubelets then restart
   the containers, and they meet again.

`group_status` has those rules, and `servers` says which processes a pod runs. Neither does I/O. `supervisor` runs
both, and `rendezvous` carries the reports.
"""
