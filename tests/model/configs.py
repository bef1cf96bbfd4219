"""The architecture file that the tests in this package share."""

SMALL_VARIANT_TOML = """
growth = [8, 16, 16]
blocks = [0, 2]
up_blocks = [0, 1]
bottleneck = 2
stem = 16
activation = "after"
squeeze = 2
compression = 0.5
"""
