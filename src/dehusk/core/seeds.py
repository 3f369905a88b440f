"""Seeds derived from a task's identity, so that execution order, threads and workers never change a result.

The `task` components are hashed: changing one of those strings changes every result that depends on it.
"""

import hashlib

import numpy as np


def derive_seed(seed: int, *task: str | int) -> int:
    """Hash `seed` and `task` into a 31-bit seed, a range that every learning library accepts."""
    identity = "\0".join(map(str, (seed, *task)))
    return int.from_bytes(hashlib.sha256(identity.encode()).digest()[:4], "little") >> 1


def create_rng(seed: int, *task: str | int) -> np.random.Generator:
    """Return a random generator seeded with `derive_seed(seed, *task)`."""
    return np.random.default_rng(derive_seed(seed, *task))
