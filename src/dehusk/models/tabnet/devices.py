"""Device selection and deterministic arithmetic for PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dehusk.core.errors import InputError


def resolve_device(name: str) -> torch.device:
    """Return the device for `name`: "cpu", "cuda" or "cuda:N". Raises InputError if it is invalid or unavailable."""
    kind, colon, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or (colon and not (index.isascii() and index.isdigit())):
        raise InputError(f"TabNet cannot run on the device {name!r}: choose cpu, cuda or cuda:N.")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"PyTorch finds {torch.cuda.device_count()} CUDA devices, so TabNet cannot run on {name!r}: "
            "choose cpu, or install a CUDA build of PyTorch on a machine with a GPU."
        )
    return torch.device("cuda", int(index or 0))


@contextmanager
def use_deterministic_arithmetic() -> Iterator[None]:
    """Use one thread, so that sums do not depend on the core count, and restore the previous state on exit."""
    thread_count = torch.get_num_threads()
    was_flushing = bool(
        torch.tensor(torch.finfo(torch.float32).tiny, dtype=torch.float32) / 2 == 0
    )  # there is no getter
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # weights of unused columns decay to denormals, which are slow on some CPUs
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
        torch.set_num_threads(thread_count)
