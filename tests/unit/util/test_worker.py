"""Calls into a child process, which must never hang their caller."""

import signal

import pytest

from gpuherd.util import worker
from gpuherd.util.subprocess import ChildError
from gpuherd.util.worker import Worker

CHILD = """
import sys
from gpuherd.util.worker_child import serve

serve(lambda size: sys.stderr.write("x" * size), 2**30)
"""


@pytest.fixture
def noisy(tmp_path, monkeypatch):
    (tmp_path / "noisy.py").write_text(CHILD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Worker("the child", "noisy") as child:
        yield child


def test_a_child_may_write_any_amount_to_its_standard_error(noisy):
    assert noisy.call(2**20) == 2**20


def test_a_stopped_child_is_replaced(noisy, monkeypatch):
    noisy.start().send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(worker, "CALL_SECONDS", 0.2)
        with pytest.raises(ChildError, match="gave no answer"):
            noisy.call(1)
    assert noisy.call(1) == 1
