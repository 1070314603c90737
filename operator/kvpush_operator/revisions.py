"""The two hashes that decide what pairs and what restarts.

Both come from the spec and never from the pods built from it, so an operator upgrade changes neither. Changing what
goes into them restarts every engine of every user: a test pins their values.
"""

import hashlib
import json
from typing import Protocol

from kvpush_connector.contract import Role
from kvpush_operator.api.rules import shared_flags_in
from kvpush_operator.api.spec import Spec

KEY_VERSION = 1


def pairing_key(spec: Spec) -> str:
    """Hashes what prefill and decode must share in order to pair. vLLM's own check ignores the weights.

    A role's own hardware and shape are left out, so that changing them rolls only that role. Only the backend that they
    lead to must be shared.
    """
    own_backend = spec.backend if spec.backend is not (spec.kv_transfer.backend or spec.profile.backend) else None
    return digest(
        KEY_VERSION,
        [spec.model.uri, spec.model.revision, spec.model.served_names],
        [spec.engine.image, spec.engine.args, [variable.explicit() for variable in spec.engine.env]],
        spec.kv_transfer.explicit(),
        spec.hardware.explicit(),
        spec.placement.explicit(),
        *filter(None, [spec.engine.restart_token, shared_flags_in(spec.prefill.args)]),  # decode has the same flags
        *([{"backend": own_backend}] if own_backend else []),
    )


def revision(spec: Spec, role: Role) -> str:
    """Hashes everything that shapes one role's pods. A new value rolls that role."""
    own = spec.role(role).explicit("replicas", "autoscaling")
    return digest(pairing_key(spec), spec.model.explicit("adapters"), spec.engine.explicit(), own)


class OfRevision(Protocol):
    @property
    def role(self) -> Role: ...

    @property
    def revision(self) -> str: ...


def is_outdated(spec: Spec, engines: OfRevision) -> bool:
    """Whether an engine, or a set of them, is of another revision than the spec's. A rollout lasts while any is."""
    return engines.revision != revision(spec, engines.role)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:8]
