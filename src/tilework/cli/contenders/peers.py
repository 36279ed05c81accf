"""The libraries that Tilework is measured against, and which of them a run uses."""

from collections.abc import Mapping

from tilework.cli.contenders.contender import Peer
from tilework.cli.contenders.numpy import NumPy
from tilework.cli.contenders.onednn import OneDnn
from tilework.cli.contenders.ort import OnnxRuntime
from tilework.cli.contenders.pytorch import PyTorch
from tilework.cli.words import BadInput

PEERS = {peer.name: peer for peer in (OneDnn(), PyTorch(), OnnxRuntime(), NumPy())}


def choose_peers(names: str, peers: Mapping[str, Peer] = PEERS) -> list[Peer]:
    """`all` that are installed, `none`, or a comma list, each of which must be installed."""
    if names == "all":
        return [peer for peer in peers.values() if peer.locate()]
    chosen = [] if names == "none" else list(dict.fromkeys(names.split(",")))
    for name in chosen:
        if name not in peers:
            raise BadInput(f"--peers: unknown peer {name!r}; choose from {', '.join(peers)}, or all or none")
        if not peers[name].locate():
            raise BadInput(f"--peers: {name} was not found")
    return [peers[name] for name in chosen]
