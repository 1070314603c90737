"""A vLLM plugin that runs the official CUDA wheel on a CPU, with no compiler.

It is installed only into the lab's engine environment. The API server, the scheduler, the KV connector and NIXL stay
the real ones; the plugin supplies a platform, an attention backend and the few kernels that the wheel lacks.
"""

import sys
from functools import partialmethod
from unittest.mock import Mock


def platform_class() -> str:
    return "kvpush_lab_vllm.platform.LabPlatform"


def register_models() -> None:
    from vllm import ModelRegistry
    from vllm.distributed.device_communicators.shm_broadcast import SpinCondition

    ModelRegistry.register_model("PacedForCausalLM", "kvpush_lab_vllm.paced:PacedForCausalLM")
    # With several ranks, each process spins for a second after a message. That starves the others on a small machine.
    SpinCondition.__init__ = partialmethod(SpinCondition.__init__, busy_loop_s=0)
    # vLLM's LLaVA imports this for Pixtral's sake. It needs torchvision, whose wheel does not load on a CPU's PyTorch.
    sys.modules["transformers.models.pixtral.image_processing_pixtral"] = Mock(spec=["_num_image_tokens"])
