"""NVIDIA's two networks, and the published hashes of the files that hold them."""

from collections.abc import Callable, Iterable

from relume.errors import RelumeError
from relume.network.layout import NVIDIA_31, NVIDIA_71, Layout

NETWORKS = {"nvidia-71": NVIDIA_71, "nvidia-31": NVIDIA_31}
# Where a build has both, the original runs the first by default.
RESOURCES = {"nvidia-31": "WEIGHTS_CC_SMALL_FP8", "nvidia-71": "WEIGHTS_HT"}

RESOURCE_HASHES = {
    "836f445d06ecd2e59bb9f17b84b91c143396fd76ccda1c9dc7fe81d5edd548f4": (
        "WEIGHTS_HT of builds 310.8.0 and 310.9.16"
    ),
    "f743e8eb320f42bc9bdc992ee2bf51f7bb7c8688ced4ecf5ce6807ec4eef7962": (
        "WEIGHTS_CC_SMALL_FP8 of build 310.9.16"
    ),
}
FILE_HASHES = {
    "e16bcf15e16e13f527491cdf7845b2fe6521a738d8f7c9c721866a8496e1fc8e": "NVIDIA's DLL 310.8.0.0",
    "2bc19bc09a7b89dd44f73e2ac0108fcc586e2154bdd0830f242f4f040e28789f": "NVIDIA's DLL 310.9.16.0",
    "984bee0f775c277d5829b8fd6775d53a7b0f75396c852b3aaf06a18375f81014": "DLL 310.8, for older GPUs",
    "e67dee209320cdafe0e93e45675d7aa34323a53acc57a72b2e40a181581c989a": "DLL 310.8, for older GPUs",
    "4b8d19bc3eff58a084f5eca7489c921501c203450169fb82ff4f649a4482ba05": "DLL 310.8, for RTX 40",
}
RECORD_HASHES = {
    "5fe2ab86289f7b21253d00368ce7a95f005ec3c8476abd7db22550b918962a5c": "block 0 of WEIGHTS_HT",
    "e7fa32bd2a8fe680eb90cfddbae7492ffedbb87fd7284cc229a2a122dc8c4fb8": "block 39 of WEIGHTS_HT",
}


def network_of(layout: Layout) -> str | None:
    return next((name for name, known in NETWORKS.items() if known == layout), None)


def identify(noun: str, names: Iterable[str], names_of: Callable[[Layout], Iterable[str]]) -> str:
    """The network that has exactly these records or tensors."""
    found = set(names)
    rosters = {network: set(names_of(layout)) for network, layout in NETWORKS.items()}
    network = min(rosters, key=lambda name: len(rosters[name] ^ found))
    differences = ("missing", rosters[network] - found), ("unknown", found - rosters[network])
    if faults := [f"{min(odd)[:80]!r} is {fault}" for fault, odd in differences if odd]:
        raise RelumeError(f"{noun} {' and '.join(faults)}; the nearest known network is {network}.")
    return network
