"""Creates progress bars, which are shown if the `fcdn_edge` logger is enabled for INFO."""

from __future__ import annotations

import io
import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class _LineWriter(io.TextIOBase):
    """Writes each update to stderr as a new line, because a log file cannot redraw a bar."""

    def write(self, text: str) -> int:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)
        return len(text)


def create_progress_bar(
    label: str, items: Iterable[Any] | None = None, **options: Any
) -> tqdm[Any]:
    """Return a tqdm progress bar on stderr.

    If stderr is not a terminal, the bar prints one line every 10 seconds.

    Args:
        label: The text before the bar.
        items: The iterable to wrap, or None if the caller calls `update`.
        **options: Further arguments of tqdm, such as `total`. `unit` defaults to frames.
    """
    is_terminal = sys.stderr.isatty()
    return tqdm(
        items,
        desc=label,
        disable=not logging.getLogger("fcdn_edge").isEnabledFor(logging.INFO),
        file=sys.stderr if is_terminal else _LineWriter(),
        position=None if is_terminal else 0,
        leave=False,
        dynamic_ncols=is_terminal,
        delay=0.3 if is_terminal else 10,
        miniters=0,
        mininterval=0.1 if is_terminal else 10,
        **{"unit": " frames", **options},
    )
