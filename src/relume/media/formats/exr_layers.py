"""Finding the colour and the motion among an EXR's channels, by their names."""

from dataclasses import dataclass

from relume.errors import RelumeError
from relume.media.formats.exr_parts import Part
from relume.media.picture import Request

_LONG_FORMS = {"red": "r", "green": "g", "blue": "b", "alpha": "a"}
_BEAUTY = ("combined", "beauty", "rgba", "rgb", "finalimage", "image", "color")


@dataclass(frozen=True)
class Layer:
    name: str
    part: int
    channels: dict[str, str]  # the full name of each, by its last letter in lower case
    bare: bool  # its channels have no prefix, so any name is its part's

    def named(self, letters: str) -> list[str]:
        """The channels with these letters, or none unless all are there."""
        found = [self.channels[letter] for letter in letters if letter in self.channels]
        return found if len(found) == len(letters) else []

    @property
    def colour(self) -> list[str]:
        """RGB or grey, and then any alpha."""
        grey = self.named("y") if self.channels.keys() <= {"y", "a"} else []
        shown = self.named("rgb") or grey
        return shown and shown + self.named("a")

    @property
    def view_layer(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def kind(self) -> str:
        return self.name.rpartition(".")[2].lower()


def layers(parts: list[Part]) -> list[Layer]:
    found: dict[tuple[int, str], Layer] = {}
    for index, part in enumerate(parts):
        for channel in [] if part.is_deep else part.channels:
            prefix, _, letter = channel.rpartition(".")
            name = prefix or part.value(b"name").decode(errors="replace")
            layer = found.setdefault((index, prefix), Layer(name, index, {}, not prefix))
            layer.channels[_LONG_FORMS.get(letter.lower(), letter.lower())] = channel
    return list(found.values())


def colour_layer(found: list[Layer], request: Request) -> Layer:
    choices = [layer for layer in found if layer.colour]
    if request.layer is not None:
        rules = [[layer for layer in choices if (layer.name or "RGB") == request.layer][:1]]
    else:
        bare = [layer for layer in choices if layer.bare]
        rules = [
            [layer for layer in bare if not layer.name and layer.named("rgb")],
            *([layer for layer in choices if layer.kind == kind] for kind in _BEAUTY),
            bare if len(bare) == 1 and bare[0].part == 0 else choices,
        ]
    matches = next(filter(None, rules), [])
    if len(matches) == 1:
        return matches[0]
    if not choices:
        listed = ", ".join(name for layer in found for name in layer.channels.values())
        raise RelumeError(
            f"{request.path} has no flat RGB pass (it has {listed or 'only deep data'}). "
            "Export one, such as Blender's Combined."
        )
    cause = "several" if request.layer is None else f"no {request.layer!r} among its"
    raise RelumeError(
        f"{request.path} has {cause} colour passes. Choose with --layer from: "
        f"{', '.join(layer.name or 'RGB' for layer in choices)}."
    )


def motion_layer(found: list[Layer], colour: Layer | None) -> tuple[Layer, str] | None:
    """The pass that goes with `colour`, and its maker: Blender or Unreal."""
    vectors = [layer for layer in found if layer.kind == "vector" and layer.named("xy")]
    own = [layer for layer in vectors if colour and layer.view_layer == colour.view_layer]
    if own or len(vectors) == 1:
        return (own or vectors)[0], "Blender"
    for layer in found:
        if layer.kind.endswith("movierenderqueue_motionvectors") and layer.named("rg"):
            return layer, "Unreal"
    return None


def depth_channel(found: list[Layer], colour: Layer | None) -> tuple[int, str] | None:
    """The part and the name of the channel that goes with `colour`."""
    named = [layer for layer in found if layer.kind in ("depth", "z") or "worlddepth" in layer.kind]
    own = [layer for layer in named if colour and layer.view_layer == colour.view_layer]
    if own or len(named) == 1:
        layer = (own or named)[0]
        return layer.part, (layer.named("z") or layer.named("r") or [*layer.channels.values()])[0]
    bare = (layer for layer in found if layer.bare and not layer.named("xz"))
    return next(((layer.part, layer.channels["z"]) for layer in bare if layer.named("z")), None)
