"""Errors that users can act on. The command line prints them without a traceback."""

from importlib.util import find_spec


class DehuskError(Exception):
    """The base class. The message states the cause and, if there is one, the fix."""


class InputError(DehuskError, ValueError):
    """The data, options or output location cannot be used."""


class MissingExtraError(DehuskError, ImportError):
    """The optional dependencies in `extra` are required for `purpose`, and are not installed."""

    def __init__(self, purpose: str, extra: str) -> None:
        super().__init__(purpose, extra)

    def __str__(self) -> str:
        purpose, extra = self.args
        return f'{purpose} needs the "{extra}" extra: run pip install ".[{extra}]" in the dehusk checkout.'


def require_extra(purpose: str, extra: str, *modules: str) -> None:
    """Raise MissingExtraError(`purpose`, `extra`) unless all `modules` are installed. Nothing is imported."""
    if not all(map(find_spec, modules)):
        raise MissingExtraError(purpose, extra)
