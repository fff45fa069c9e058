"""Checks of the real ultralytics and rfdetr, with random weights and no network.

Importing them changes the process: its environment, `torch.save` and the precision of matrix products. So
test_compat_wrappers.py runs these in a process of their own. By hand:

    PYTHONPATH=tests/compat:tests/released pytest tests/compat/wrapped/check_patch.py
"""

import os
import socket
import sys
import tempfile
from pathlib import Path

import pytest

_LOOK_UPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
_SENDS = ("socket.connect", "socket.sendto")
_settings = tempfile.TemporaryDirectory(prefix="rtkernels-tests-")
_attempts = []


def _refuse_network(event, arguments):
    if event in _LOOK_UPS or (event in _SENDS and arguments[0].family in (socket.AF_INET, socket.AF_INET6)):
        _attempts.append((event, arguments))
        raise OSError("these tests use no network")


def pytest_configure(config):
    """Only when these files are named: a run of the whole suite also loads this one."""
    if not any("wrapped" in Path(argument).parts for argument in config.args):
        return
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", HF_HUB_OFFLINE="1")
    os.environ.update(YOLO_CONFIG_DIR=_settings.name, RF_HOME=_settings.name)
    Path(_settings.name, "Ultralytics").mkdir()
    Path(_settings.name, "Ultralytics", "Arial.ttf").touch()  # else it is downloaded; nothing draws text
    sys.addaudithook(_refuse_network)


@pytest.fixture(autouse=True)
def _offline_in_a_temporary_folder(tmp_path, monkeypatch):
    """Fails a test that tried to reach a host, even if the package swallowed the error."""
    assert os.environ["YOLO_CONFIG_DIR"] == _settings.name
    monkeypatch.chdir(tmp_path)
    yield
    attempts, _attempts[:] = list(_attempts), []
    assert not attempts
