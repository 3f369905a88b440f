"""`dehusk.why`: attribute one file's score to concepts and features.

This module imports little, so that the worker process starts before the main process loads the heavy libraries.
"""

import os
from typing import TYPE_CHECKING, Any

from dehusk.workflows.workers import start_file_workers

if TYPE_CHECKING:
    from dehusk.schema.attribution import FileAttribution


def why(file: str | os.PathLike[str], model: Any, **options: Any) -> FileAttribution:
    """Attribute the score of the PE file `file` to concepts and features.

    `model` is any callable model of EMBER's or packware's columns, or of bytes: an object, a model file or
    "module:name". `options` are the command's options; `reference` is a second file with which to contrast `file`.
    """
    with start_file_workers(1):
        from dehusk.workflows.file_attribution import WhySettings, attribute_file

        return attribute_file(file, model, WhySettings.from_options(options))
