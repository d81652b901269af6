"""Pillow's ways to measure text, which went in version 10."""

from typing import Any

__all__ = ["getsize", "textsize"]


def getsize(font: Any, text: str, **options: Any) -> tuple[int, int]:
    """The height is measured from the top of the line, not of the glyphs."""
    left, _, right, bottom = font.getbbox(text, **options)
    return right - min(left, 0), bottom


def textsize(draw: Any, text: str, font: Any = None, spacing: int = 4) -> tuple[int, int]:
    font, lines = font or draw.getfont(), text.split("\n")
    if len(lines) == 1:
        return getsize(font, text)
    height = len(lines) * (getsize(font, "A")[1] + spacing) - spacing
    return max(getsize(font, line)[0] for line in lines), height
