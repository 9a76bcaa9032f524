"""What an export is to do, and the `relume render` command that does the same."""

import os
import re
import shlex
from dataclasses import dataclass

from relume.pipeline.controls import Controls
from relume.studio.library import Item
from relume.studio.models import EngineOptions
from relume.studio.sources import Target


def _flags(controls: Controls) -> list[str]:
    defaults, words = vars(Controls()), []
    for name, value in vars(controls).items():
        flag = name.replace("_", "-")
        if value == defaults[name]:
            continue
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            values = value if isinstance(value, tuple) else [value]
            words += [f"--{flag}", *(str(one).removesuffix(".0") for one in values)]
    return words


def _as_path(name: str) -> str:
    return f"./{name}" if name.startswith("-") else name


def _quoted(word: str) -> str:
    if os.name != "nt":
        return shlex.quote(word)
    # Double quotes are all that cmd and PowerShell share, and no file there has one in its name.
    return word if re.fullmatch(r"[\w./:\\-]+", word) else '"{}"'.format(word.replace('"', "_"))


@dataclass(frozen=True)
class Order:
    item: Item
    model: str
    controls: Controls
    target: Target

    @property
    def output_name(self) -> str:
        return f"{self.item.stem}.relume{self.target.suffix}"

    def command(self, engine: EngineOptions) -> str:
        """To be run in the folder that holds the user's file, and the mask if there is one."""
        item = self.item
        words = ["relume", "render", _as_path(item.name)]
        own = next(iter(item.source.targets.values()))
        if self.target != own or item.name != item.stem + own.suffix:  # or it is named so anyway
            words += ["-o", _as_path(self.output_name)]
        options = {
            "model": None if self.model == "default" else _as_path(self.model),
            "mask": _as_path(item.mask_name) if item.mask.path else None,
            "codec": self.target.codec,
            **{name: value for name, value in engine.items() if value != "auto"},
        }
        for name, value in options.items():
            words += [] if value is None else [f"--{name}", str(value)]
        return " ".join(map(_quoted, words + _flags(self.controls)))
