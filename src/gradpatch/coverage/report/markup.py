"""What the parts of the HTML page share."""

from html import escape

from gradpatch.errors import printable

MOST_ROWS = 150


def as_text(text: str) -> str:
    return escape(printable(text))
