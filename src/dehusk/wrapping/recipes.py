"""Recipes: the external command that makes each kind of wrapped copy, read from TOML."""

import hashlib
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from dehusk.core.errors import InputError
from dehusk.core.toml_files import read_packaged_toml, read_toml

ORIGINAL_WRAPPER = "none"  # the manifest's `wrapper` value for an original
ORIGINALS_DIRECTORY = "original"
NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")  # a wrapper's name is also a directory name
PLACEHOLDER_PATTERN = re.compile(r"\{(input|output)\}")

Arguments = Annotated[list[str], msgspec.Meta(min_length=1)]


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How to make one kind of wrapped copy. `{input}` and `{output}` stand for fixed names in a temporary directory."""

    command: Arguments  # run once per file; if it never mentions {output}, it must modify {input} in place
    setup: Arguments | None = None  # run once; the files that it creates are copied to each command's directory
    files: dict[Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.-]*\Z")], str] = {}  # text files that `command` reads
    packed: bool | None = None  # the copy's packing label; None inherits the original's
    suffix: Annotated[str, msgspec.Meta(pattern=r"\A\.[A-Za-z0-9]{1,8}\Z")] | None = None  # None keeps the original's
    requires_signature: bool = False
    install: str | None = None  # shown if a tool is missing

    @property
    def is_in_place(self) -> bool:
        return not any("{output}" in text for text in (*self.command, *self.files.values()))

    def compute_digest(self) -> str:
        """Return a hash of the recipe, which identifies the copies that it made."""
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()

    def find_missing_tools(self) -> list[str]:
        """Return the programs of `setup` and `command` that are not installed."""
        programs = dict.fromkeys(arguments[0] for arguments in (self.setup, self.command) if arguments)
        return [program for program in programs if shutil.which(program) is None]


def load_recipes(path: Path | None = None) -> dict[str, Recipe]:
    """Return the built-in recipes by name, extended or overridden by those in the TOML file `path`."""
    recipes = _parse_recipes(read_packaged_toml("wrapping/recipes.toml"), Path("recipes.toml"))
    return recipes | _parse_recipes(read_toml(path), path) if path else recipes


def substitute_placeholders(text: str, file_names: Mapping[str, str]) -> str:
    """Return `text` with `{input}` and `{output}` replaced from `file_names`. Other braces are left unchanged."""
    return PLACEHOLDER_PATTERN.sub(lambda match: file_names[match[1]], text)


def _parse_recipes(tables: dict[str, Any], path: Path) -> dict[str, Recipe]:
    if not tables:
        raise InputError(f"{path.name} defines no recipe. Add a table such as [my-packer] with a `command` list.")
    recipes = {}
    for name, table in tables.items():
        if not NAME_PATTERN.fullmatch(name) or name in (ORIGINAL_WRAPPER, ORIGINALS_DIRECTORY):
            raise InputError(
                f"{path.name}: {name!r} is not a valid wrapper name. Use up to 40 lower-case letters, digits, '-' and "
                f"'_'; {ORIGINAL_WRAPPER!r} and {ORIGINALS_DIRECTORY!r} are reserved."
            )
        try:
            recipe = msgspec.convert(table, Recipe)
        except msgspec.ValidationError as error:
            raise InputError(f"{path.name}, recipe {name!r}: {error}.") from None
        _validate_recipe(recipe, f"{path.name}, recipe {name!r}")
        recipes[name] = msgspec.structs.replace(
            recipe,
            command=_resolve_arguments(recipe.command, path),
            setup=recipe.setup and _resolve_arguments(recipe.setup, path),
        )
    return recipes


def _validate_recipe(recipe: Recipe, location: str) -> None:
    if PLACEHOLDER_PATTERN.search(recipe.command[0]):
        raise InputError(f"{location}: `command` must start with a tool, not {recipe.command[0]}. No sample is run.")
    if not any("{input}" in text for text in (*recipe.command, *recipe.files.values())):
        raise InputError(f"{location}: neither `command` nor `files` mentions {{input}}.")
    if any("\0" in argument for argument in (*recipe.command, *(recipe.setup or ()))):
        raise InputError(f"{location}: an argument contains a NUL character.")


def _resolve_arguments(arguments: list[str], recipes_path: Path) -> list[str]:
    """Expand `{recipes}` to the directory of `recipes_path`, against which a program's relative path also resolves."""
    directory = recipes_path.absolute().parent
    program, *rest = (argument.replace("{recipes}", str(directory)) for argument in arguments)
    return [program if Path(program).name == program else str(directory / Path(program).expanduser()), *rest]
