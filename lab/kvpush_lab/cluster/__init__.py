"""A real Kubernetes on one machine.

The control plane runs anywhere. Nodes need root: `lifecycle` starts `hub` in namespaces of its own, with no uplink,
and the hub starts the control plane and one `node` for each entry in `layout`. Killing the hub ends all of it.
"""
