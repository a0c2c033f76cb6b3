"""Import FAISS so that its idle threads sleep."""

import os
import sys
from importlib import import_module
from typing import Any

POLICY = "OMP_WAIT_POLICY"


def load_faiss() -> Any:
    """The module `faiss`. Its threads take turns with NumPy's, and if both spin while idle, all is up to twice as slow.

    FAISS's own copy of OpenMP reads the policy as it is loaded. A policy that the user has set is kept.
    """
    if POLICY in os.environ or "faiss" in sys.modules:
        return import_module("faiss")
    os.environ[POLICY] = "PASSIVE"
    try:
        return import_module("faiss")
    finally:
        os.environ.pop(POLICY, None)
