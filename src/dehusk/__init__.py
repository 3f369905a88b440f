"""Find out whether a static malware classifier decides on behaviour or on the wrapper."""

import os
from typing import TYPE_CHECKING, Any

from dehusk.core.errors import DehuskError, InputError

if TYPE_CHECKING:
    from dehusk.core.dataset import Dataset
    from dehusk.data.loading import load
    from dehusk.workflows.audit import audit
    from dehusk.workflows.compare import compare
    from dehusk.workflows.convert import convert
    from dehusk.workflows.explain import explain
    from dehusk.workflows.extract import extract
    from dehusk.workflows.inspect import inspect
    from dehusk.workflows.mitigate import mitigate
    from dehusk.workflows.rejudge import rejudge
    from dehusk.workflows.result import Result
    from dehusk.workflows.study import study
    from dehusk.workflows.why import why
    from dehusk.workflows.wrap import wrap

__all__ = [
    "Dataset",
    "DehuskError",
    "InputError",
    "Result",
    "audit",
    "compare",
    "convert",
    "explain",
    "extract",
    "inspect",
    "load",
    "mitigate",
    "rejudge",
    "study",
    "why",
    "wrap",
]

# Idle OpenMP threads otherwise spin, which makes training many times slower whenever a core is busy. A library reads
# this when it is loaded.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def __getattr__(name: str) -> Any:
    """Import an export on first use, so that `dehusk --help` and each worker start without the heavy libraries."""
    match name:
        case "Dataset":
            from dehusk.core.dataset import Dataset
        case "Result":
            from dehusk.workflows.result import Result
        case "load":
            from dehusk.data.loading import load
        case "audit":
            from dehusk.workflows.audit import audit
        case "compare":
            from dehusk.workflows.compare import compare
        case "convert":
            from dehusk.workflows.convert import convert
        case "explain":
            from dehusk.workflows.explain import explain
        case "extract":
            from dehusk.workflows.extract import extract
        case "inspect":
            from dehusk.workflows.inspect import inspect
        case "mitigate":
            from dehusk.workflows.mitigate import mitigate
        case "rejudge":
            from dehusk.workflows.rejudge import rejudge
        case "study":
            from dehusk.workflows.study import study
        case "why":
            from dehusk.workflows.why import why
        case "wrap":
            from dehusk.workflows.wrap import wrap
        case _:
            raise AttributeError(f"module 'dehusk' has no attribute {name!r}")
    return locals()[name]


def __dir__() -> list[str]:
    return __all__
