"""Parsing and validation of TOML architecture files."""

from pathlib import Path

import pytest

from fcdn_edge.model.architecture import Architecture
from fcdn_edge.model.architecture_config import resolve_architecture
from fcdn_edge.model.classifiers import CLASSIFIERS
from tests.helpers import get_cli_error
from tests.model.configs import SMALL_VARIANT_TOML


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_config_is_parsed_with_or_without_bom_and_crlf(encoding, newline):
    Path("config").write_text(SMALL_VARIANT_TOML + "# caf\xe9", encoding, newline=newline)
    expected = Architecture((8, 16, 16), (0, 2), 2, 16, (0, 1), "after", 2, 0.5)
    assert resolve_architecture("config") == expected


@pytest.mark.parametrize(
    "name, config",
    [
        ("densenet40", "family = 'densenet'\ngrowth = 12\nblocks = [12, 12, 12]\nstem = 16"),
        ("msdnet", "family='msdnet'\ngrowth=[8, 16, 32]\nblocks=[1, 2, 3, 6]\nstem=[16, 32, 64]"),
    ],
)
def test_family_selects_a_classifier(name, config):
    Path("config").write_text(config)
    assert resolve_architecture("config") == resolve_architecture(name) == CLASSIFIERS[name]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("stem", "stm", "unknown field 'stm'"),
        ("stem = 16", "stem: 16", "line 6"),
        ("stem = 16", "stem = 18", "stem must be a multiple of 4 from 4 to 16384, got 18"),
        ("bottleneck = 2", "", "bottleneck: Field required"),
        ("[8, 16, 16]", "[8, 16]", "one for each block"),
        ("[8, 16, 16]", "4096", "16384 channels"),
        ("[0, 2]", "[0, 2000000000]", "0 to 64 layers"),
        ("0.5", "nan", "compression"),
        ("stem = 16", "stride = 3", "stride must be 1, or 2"),
        ("blocks = [0, 2]", "blocks = [1, 2]\nstride = 2", "if blocks starts with 0"),
        ("stem = 16", "family = []", "family must be 'densenet' or 'msdnet'"),
        ("stem = 16", "family = 'densenet'", "the fields are growth, blocks, stem, squeeze"),
        ("after", "post", "'before' or 'after'"),
    ],
)
def test_invalid_config_is_rejected_before_output_is_created(synthetic_dataset, old, new, message):
    Path("a.toml").write_text(SMALL_VARIANT_TOML.replace(old, new))
    assert message in get_cli_error(
        "train", "--data", synthetic_dataset, "-o", "run", "--model", "a.toml"
    )
    assert not Path("run").exists()
