"""The network's dimensions, in a module of their own so that a bundle opens without PyTorch."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Bert4RecConfig:
    """The field names are public: they are command-line options and the manifest's `shape`."""

    width: int = 64  # hidden size
    layers: int = 2
    heads: int = 2
    window: int = 50  # maximum sequence length, [MASK] included
    expansion: int = 2  # feed-forward size divided by hidden size
    context: bool = False  # whether the input includes each event's time gap and role
    paper: bool = False  # the architecture exactly as Sun et al. published it
