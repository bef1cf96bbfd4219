"""Select a font that has the glyphs of a text."""

from __future__ import annotations

import io
import logging
from functools import cache

from PIL import ImageFont

log = logging.getLogger(__name__)

# FiraGO (SIL Open Font License) covers Latin, Greek, Cyrillic, Georgian, Arabic, Hebrew, Thai and
# Devanagari.
_PACKAGED_FONT_NAME = "figo"
# Fonts for other scripts, chiefly Chinese, Japanese and Korean, which Pillow searches for in the
# system's font directories.
_SYSTEM_FONT_FILENAMES = (
    "NotoSansCJK-Regular.ttc",  # Linux
    "DejaVuSans.ttf",  # Linux
    "Arial Unicode.ttf",  # macOS
    "msyh.ttc",  # Windows
    "malgun.ttf",  # Windows
)
_UNASSIGNED_CHARACTER = "\U0010ffff"  # Every font draws this noncharacter as its missing glyph.
_PROBE_SIZE = 24  # pixels


def select_font(text: str, size: float) -> ImageFont.FreeTypeFont:
    """Return a font of `size` pixels for `text`.

    This is the packaged font, unless it lacks a glyph of `text` and a system font has them all. If
    no font has them all, a warning is logged once.
    """
    return _find_font(text).font_variant(size=size)


@cache
def _load_packaged_font() -> ImageFont.FreeTypeFont:
    import pymupdf_fonts  # needed only for a legend

    return ImageFont.truetype(io.BytesIO(pymupdf_fonts.myfont(_PACKAGED_FONT_NAME)), _PROBE_SIZE)


@cache
def _find_font(text: str) -> ImageFont.FreeTypeFont:
    if _has_glyphs(_load_packaged_font(), text):
        return _load_packaged_font()
    for filename in _SYSTEM_FONT_FILENAMES:
        try:
            font = ImageFont.truetype(filename, _PROBE_SIZE)
        except OSError:  # The font is not installed.
            continue
        if _has_glyphs(font, text):
            return font
    log.warning(
        "The legend's fonts lack characters of %r; for Chinese, Japanese and Korean, install "
        "Noto Sans CJK (the package fonts-noto-cjk)",
        text,
    )
    return _load_packaged_font()


def _has_glyphs(font: ImageFont.FreeTypeFont, text: str) -> bool:
    missing_glyph = bytes(font.getmask(_UNASSIGNED_CHARACTER))
    return all(bytes(font.getmask(character)) != missing_glyph for character in set(text))
