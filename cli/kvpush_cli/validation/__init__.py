"""The checks of `kvpush render` that go beyond the resource's own schema. They do no I/O.

The API server accepts a resource without looking into its pod templates, and refuses only the children. So `refusals`
checks those parts against Kubernetes' `schema` and `rules`.
"""
