"""Tests the package's lazily loaded names."""

import inspect
import sys

import fcdn_edge


def test_dir_lists_every_usable_public_name(monkeypatch):
    monkeypatch.setattr(fcdn_edge, "find_spec", lambda name: True)
    assert set(fcdn_edge.__all__) <= set(dir(fcdn_edge))


def test_introspection_works_without_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    members = dict(inspect.getmembers(fcdn_edge))
    assert set(fcdn_edge.__all__) - members.keys() == {"train_model", "resume_training"}
