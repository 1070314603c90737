"""A vLLM plugin that runs the official CUDA wheel on a CPU, with no compiler.

It is installed only into the lab's engine environment. The API server, the scheduler, the KV connector and NIXL stay
the real ones; the plugin supplies a platform, an attention backend and the few kernels that the wheel lacks.
"""

import os
import sys
import time
from functools import partial, partialmethod
from unittest.mock import Mock


def platform_class() -> str:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "kvpush_lab_vllm.gpu.platform.InterpretedPlatform"
    return "kvpush_lab_vllm.platform.LabPlatform"


def register_models() -> None:
    from vllm import ModelRegistry
    from vllm.distributed.device_communicators import shm_broadcast

    ModelRegistry.register_model("PacedForCausalLM", "kvpush_lab_vllm.paced:PacedForCausalLM")
    # With several ranks, each process spins while it waits for a message. That starves the others on a small machine.
    shm_broadcast.SpinCondition.__init__ = partialmethod(shm_broadcast.SpinCondition.__init__, busy_loop_s=0)
    shm_broadcast.sched_yield = partial(time.sleep, 0.001)
    # vLLM's LLaVA imports this for Pixtral's sake. It needs torchvision, whose wheel does not load on a CPU's PyTorch.
    sys.modules["transformers.models.pixtral.image_processing_pixtral"] = Mock(spec=["_num_image_tokens"])
