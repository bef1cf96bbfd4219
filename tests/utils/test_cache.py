"""Tests the source digest that cache keys include."""

import hashlib

from fcdn_edge.utils.cache import hash_source_files


def test_source_digest_covers_python_files_in_name_order(tmp_path):
    for name in ("b.py", "a.py", "notes.txt"):
        (tmp_path / name).write_text(name)
    assert hash_source_files(tmp_path) == hashlib.sha256(b"a.pyb.py").hexdigest()
