"""Where the lab finds the checkout, and keeps what it fetches and runs."""

import os
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CHART = CHECKOUT / "charts" / "kvpush"

LAB = Path(os.environ.get("KVPUSH_LAB_DIR", CHECKOUT / ".lab")).resolve()
ENGINE_ENV = LAB / "engine"
VLLM_CACHE = LAB / "vllm-cache"
MODELS = LAB / "models"
TINY_MODELS = MODELS / "tiny"
KUBERNETES = LAB / "kubernetes"
LIBFABRIC = LAB / "libfabric"
DEBIAN = LAB / "debian"
RUNS = LAB / "runs"
