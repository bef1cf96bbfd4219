"""Tests of progress bars."""

from fcdn_edge.utils.progress import create_progress_bar


def test_progress_is_printed_as_plain_lines_without_a_terminal(caplog, capsys):
    caplog.set_level("INFO", "fcdn_edge")
    with (
        create_progress_bar("Outer", total=2) as outer,
        create_progress_bar("Inner", total=4) as inner,
    ):
        outer.refresh()
        inner.refresh()
    lines = capsys.readouterr().err.split("\n")
    assert [line[:5] for line in lines] == ["Outer", "Inner", ""]
    assert all(line.isprintable() for line in lines)
