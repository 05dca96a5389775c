"""Reports, each one HTML page with no scripts and no outside files. Their words are in `templates/`."""

from ._writing import MOST_GROUPS_DRAWN, write_page

__all__ = ["MOST_GROUPS_DRAWN", "write_page"]
