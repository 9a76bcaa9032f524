"""The training pictures of several pair sets, checked before a run starts."""

from collections import Counter
from collections.abc import Iterator, Sequence

from relume.arrays import Array
from relume.errors import RelumeError
from relume.training.pairs import HELD_OUT, TRAIN, PairSet, files_in

Layers = dict[str, Array]
Entry = tuple[int, str]  # a pair set's position, and a name in it

_LAYERS = ("input", "target", "traced", "normal", "occlusion", "hud", "motion")
_MEMORY = 4 << 30  # bytes of pictures kept decoded; the rest are read when needed
_NAMED = 20  # faults


def _size(picture: Array) -> str:
    return f"{picture.shape[1]}x{picture.shape[0]}"


def read_pair(pairs: PairSet, split: str, name: str, layers: Sequence[str] = _LAYERS) -> Layers:
    """Those of `layers` that the pair has. The first is "input"."""
    found = {key: got for key in layers if (got := pairs.layer(split, key, name)) is not None}
    for key, picture in found.items():
        if picture.shape[:2] != found["input"].shape[:2]:
            raise RelumeError(
                f"{pairs.path(split, key, name)} is {_size(picture)}, but its input is "
                f"{_size(found['input'])}."
            )
    return found


def unmatched(pairs: PairSet) -> Iterator[str]:
    """Names that do not pair up. A set with no targets at all is unpaired, which is no fault."""
    places = {(pairs.place(s, "input"), pairs.place(s, "target")) for s in (TRAIN, HELD_OUT)}
    for sides in sorted(places):
        inputs, targets = (Counter(path.stem for path in files_in(side)) for side in sides)
        for here, there, own, other in ((*sides, inputs, targets), (*sides[::-1], targets, inputs)):
            for name, count in own.items():
                if count > 1:
                    yield f"{here} has {count} files named {name}."
                # An interrupted `relume pairs` leaves a target without its input.
                elif targets and name not in other and not (pairs.settings and own is targets):
                    yield f"{here / name} has no match in {there}."


class Dataset:
    def __init__(self, sets: Sequence[PairSet], crop: int, *, photos: bool) -> None:
        """`photos` says whether the run learns from the sets' photographs."""
        self._sets, self._crop, self._room = sets, crop, _MEMORY
        self._kept: dict[tuple[Entry, bool], Layers] = {}
        self.entries = [(i, name) for i, pairs in enumerate(sets) for name in pairs.names(TRAIN)]
        self.photos = [
            (i, n) for i, s in enumerate(sets) for n in s.names(TRAIN, "photos") * photos
        ]
        self._check([fault for pairs in sets for fault in unmatched(pairs)])
        folders = ", ".join(str(pairs.folder) for pairs in sets)
        if not self.entries:
            raise RelumeError(
                f"There are no training pairs in {folders}. Add pictures, or run `relume pairs` "
                "with more --scenes."
            )
        if photos and not self.photos:
            raise RelumeError(
                f"The adversarial term needs photographs, and {folders} has none. Put some in "
                "photos/, or set adversarial to 0."
            )
        if not photos and (lone := [e for e in self.entries if not self._has(e, "target")]):
            raise RelumeError(
                f"{sets[lone[0][0]].folder} has inputs but no targets. Add target/, or add photos/ "
                "and pass --recipe look."
            )
        self.clips = [i for i in range(len(self.entries)) if self.continues(i + 1)]

    def _check(self, faults: list[str]) -> None:
        for entries, photo in ((self.entries, False), (self.photos, True)):
            for entry in entries:
                try:
                    self.read(entry, photo=photo)
                except RelumeError as error:
                    faults.append(str(error))
        if faults:
            more = f" There are {len(faults) - _NAMED} more." * (len(faults) > _NAMED)
            raise RelumeError(f"{' '.join(faults[:_NAMED])}{more} Mend or remove those files.")

    def _has(self, entry: Entry, layer: str) -> bool:
        return self._sets[entry[0]].path(TRAIN, layer, entry[1]) is not None

    def is_rendered(self, index: int) -> bool:
        """Whether `relume pairs` made that entry."""
        return bool(self._sets[self.entries[index][0]].settings)

    def continues(self, index: int) -> bool:
        """Whether that entry is the frame after the one before it."""
        return index < len(self.entries) and self._has(self.entries[index], "motion")

    def read(self, entry: Entry, *, photo: bool = False) -> Layers:
        if layers := self._kept.get((entry, photo)):
            return layers
        pairs, name, main = self._sets[entry[0]], entry[1], "photos" if photo else "input"
        if photo and (picture := pairs.layer(TRAIN, main, name)) is not None:
            layers = {"input": picture}
        else:
            layers = read_pair(pairs, TRAIN, name)
        if min(layers["input"].shape[:2]) < self._crop:
            raise RelumeError(
                f"{pairs.path(TRAIN, main, name)} is {_size(layers['input'])}, smaller than the "
                f"recipe's crop of {self._crop}."
            )
        self._room -= sum(picture.nbytes for picture in layers.values())
        if self._room > 0:
            self._kept[entry, photo] = layers
        return layers
