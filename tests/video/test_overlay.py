"""The glyphs of the overlay's legend."""

import string

import numpy as np
import pytest
from PIL import ImageFont

from fcdn_edge.types import Classes
from fcdn_edge.video.overlay import OverlayRenderer


def render_legend(name):
    renderer = OverlayRenderer(Classes((name, "x"), ((255, 0, 0), (0, 255, 0))), show_legend=True)
    return renderer.render(
        np.zeros((720, 96, 3), np.uint8), np.zeros((720, 96), np.uint8)
    ).tobytes()


def test_letters_of_many_scripts_have_distinct_glyphs(caplog):
    letters = "aeéäñßłğдїλאبกकა"
    assert len(set(map(render_legend, letters))) == len(letters)
    assert render_legend(f"{string.ascii_letters} 1/2_-") != render_legend("")
    assert render_legend("e\N{COMBINING ACUTE ACCENT}") == render_legend("é")
    assert not caplog.records


@pytest.mark.parametrize(
    "filename, letters", [("NotoSansCJK-Regular.ttc", "道车く도"), ("DejaVuSans.ttf", "ճաղ")]
)
def test_a_system_font_draws_the_letters_that_the_packaged_font_lacks(filename, letters, caplog):
    try:
        ImageFont.truetype(filename)
    except OSError:
        pytest.skip(f"{filename} is not installed")
    assert len(set(map(render_legend, letters))) == len(letters)
    assert not caplog.records


def test_a_character_that_no_font_has_is_reported_once(caplog):
    assert render_legend("a\U0010fffc") == render_legend("a\U0010fffc")
    (record,) = caplog.records
    assert repr("a\U0010fffc") in record.getMessage()
