"""Where a slide's tissue is, and the grid of tiles that covers it."""

from typing import TYPE_CHECKING

from slidewise.engine.core.lazy import lazy_names

if TYPE_CHECKING:
    from slidewise.engine.tissue.rule import find_tissue

__all__ = ["find_tissue"]
__getattr__ = lazy_names(__name__, {"find_tissue": "rule"})
