"""Presets: controls by name, or in a TOML file."""

import dataclasses
import json
import logging
import os
import re
import unicodedata
from pathlib import Path
from typing import Any

from relume.config_files import nearest, read_text
from relume.errors import RelumeError
from relume.files import atomic_write, check_output
from relume.pipeline.controls import SWITCHES, WORDS, Controls

PRESETS = {
    "default": Controls(),
    "subtle": Controls(tone=0.3, structure=0.7),
    "natural": Controls(style=1),
    "cinematic": Controls(style=2),
    "portrait": Controls(tone=0.5, structure=0.84, skin=0.27),
    "photoreal": Controls(scale=2, detail=2),
    "draft": Controls(scale=0.5),
}
_FORMAT, _VERSION = "relume-preset", 1
_log = logging.getLogger("relume")
_KEYS = [field.name for field in dataclasses.fields(Controls)]


def _table(text: str) -> dict[str, Any]:
    import tomllib  # here, as it would slow every start

    try:
        # No value depends on its case, and TOML itself would refuse True.
        table = tomllib.loads(text.lower())
        repr(table)  # a number that is too long to show in a message fails here
        return table
    except (ValueError, RecursionError) as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.rstrip().split("\n")[int(number[1]) - 1 if number else -1 :][:1]
        raise RelumeError(
            f"It is not TOML, at {''.join(line).strip()!r:.80}: {error}. Write one control a line, "
            'such as intensity = 0.5 or mask_blend = "mean".'
        ) from error


def from_toml(text: str) -> Controls:
    text = unicodedata.normalize("NFKC", re.sub(r"\r+\n?", "\n", text))  # no-break spaces, say
    if not (table := _table(text)):
        _log.warning("The preset is empty, so it changes no control.")
    if table.pop("format", _FORMAT) != _FORMAT:
        raise RelumeError(f'It is another kind of file. A preset has format = "{_FORMAT}".')
    if (version := str(table.pop("version", _VERSION))) != str(_VERSION):
        raise RelumeError(
            f"Its version is {version:.40}, and this Relume reads {_VERSION}. Upgrade Relume."
        )
    values = {}
    for written, value in table.items():
        key = re.sub(r"[- ]", "_", written).replace("color", "colour")
        if isinstance(value, dict):
            raise RelumeError(
                f"It has a table, [{written:.40}]. Put each control at the top level."
            )
        if key not in _KEYS:
            typed = re.search(
                rf"^\W*({re.escape(written)})\W*=", text, re.IGNORECASE | re.MULTILINE
            )
            raise RelumeError(
                f"There is no control {typed[1] if typed else written!r:.60}. "
                f"{nearest(key, [*_KEYS, 'format', 'version'], 'keys')}"
            )
        if key in values:
            raise RelumeError(f"It sets {key} twice. Remove one of the lines.")
        if isinstance(value, bool) and key not in SWITCHES:
            raise RelumeError(f"{key} is not a switch. Give it a value in place of true or false.")
        if isinstance(value, str) and key not in WORDS:
            kind = "true or false" if key in SWITCHES else "it in figures"
            raise RelumeError(f"{key} is the text {value!r:.60}. Give {kind}, without quotes.")
        values[key] = value
    return Controls(**values)


def to_toml(controls: Controls) -> str:
    """Only what differs from the defaults, so that controls added later cost no new version."""
    defaults = vars(Controls())
    changed = {key: value for key, value in vars(controls).items() if value != defaults[key]}
    entries = {"format": _FORMAT, "version": _VERSION, **changed}
    # JSON spells these numbers, switches, words and lists just as TOML does.
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in entries.items())


def load_preset(preset: str | os.PathLike[str]) -> Controls:
    """The controls in a TOML file, or those of a named preset if there is no such file."""
    if not isinstance(preset, str | os.PathLike):
        raise RelumeError(f"The preset is {preset!r:.60}. Give a name or a path.")
    name = os.fspath(preset)
    if os.path.isfile(name):  # noqa: PTH113  (pathlib raises on a name that is too long)
        try:
            return from_toml(read_text(Path(name)))
        except RelumeError as error:
            raise RelumeError(f"Cannot use the preset {name}. {error}") from error
    if name.lower() not in PRESETS:
        raise RelumeError(
            f"There is no preset or file {name!r}. {nearest(name.lower(), PRESETS, 'presets')}"
        )
    return PRESETS[name.lower()]


def save_preset(
    controls: Controls, path: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Write a TOML file from which `load_preset` gives `controls` back."""
    if not isinstance(controls, Controls):
        raise RelumeError(f"controls is {controls!r:.60}. Give a relume.Controls.")
    check_output(Path(path), overwrite=overwrite)
    with atomic_write(Path(path), overwrite=overwrite) as partial:
        partial.write_bytes(to_toml(controls).encode())
