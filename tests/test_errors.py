"""Tests the reason and remedy of exceptions, and the redaction of URLs in them."""

import pickle
from pathlib import Path

import pytest

from fcdn_edge.errors import AccuracyError, FcdnError, InputError, redact_urls, require_module


@pytest.mark.parametrize(
    "error, expected_message",
    [
        (FcdnError("failed"), "failed"),
        (InputError("failed", remedy="retry"), "failed; retry"),
        (AccuracyError("failed", {"miou": 1}, remedy="retry"), "failed; retry"),
    ],
)
def test_pickling_preserves_the_message_and_attributes(error, expected_message):
    restored = pickle.loads(pickle.dumps(error))
    assert type(restored) is type(error)
    assert str(restored) == str(error) == expected_message
    assert vars(restored) == vars(error)


def test_missing_module_error_has_the_install_command_as_its_remedy():
    with pytest.raises(InputError) as raised:
        require_module("fcdn_missing_module", "plotting", "plot")
    assert raised.value.reason == "plotting needs fcdn_missing_module"
    assert ".[plot]" in raised.value.remedy


@pytest.mark.parametrize(
    "url, expected",
    [
        ("rtsp://admin:secret@camera.invalid:554", "rtsp://camera.invalid:554"),
        ("rtsp://admin:p@secret@[::1]/live", "rtsp://[::1]/..."),
        ("rtsp://admin:my secret@camera.invalid", "rtsp://camera.invalid"),
        ("rtsp://admin:secret/#?@camera.invalid", "rtsp://..."),
        ("rtsp://camera.invalid/user=admin&password=secret", "rtsp://camera.invalid/..."),
        ("git+https://secret@host.invalid?token=secret", "git+https://host.invalid/..."),
    ],
)
@pytest.mark.parametrize("convert", [str, Path])
@pytest.mark.parametrize("template", ["{} does not exist", "got '{}'.", "/home/{}: failed"])
def test_an_error_keeps_only_the_scheme_and_host_of_a_url(url, expected, convert, template):
    message = str(InputError(template.format(convert(url))))
    assert message == template.format(expected) == redact_urls(message)


@pytest.mark.parametrize(
    "text", ["http://127.0.0.1:8000/", "csi://0", r"C:\a@b\c.mp4", "C:/a/b", "line 2: /a/12:30@b"]
)
def test_text_without_credentials_is_not_redacted(text):
    assert redact_urls(text) == text
