"""A self-hosted BERT4Rec recommender. `load_model` opens a trained model in this process."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nextitem.library import Model, Recommendation, load_model

__all__ = ["Model", "Recommendation", "load_model"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line does not wait for NumPy and Numba."""
    if name not in __all__:
        raise AttributeError(f"module 'nextitem' has no attribute {name!r}")
    from nextitem.compiled import ensure_writable_cache

    ensure_writable_cache()
    from nextitem import library

    return getattr(library, name)
