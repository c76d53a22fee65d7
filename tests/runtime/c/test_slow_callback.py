"""The watchdog looks on while a rank loads, but a host's callback may take any time."""

import time

from tests.support.c_api import NULL, owned, text


def test_a_slow_callback_while_loading_is_no_hang(load, monkeypatch, tmp_path):
    slept = []

    def log(_level, message, _user):
        if "no GPU can be used" in text(message):
            time.sleep(5.5)  # A hang while loading is reported after 5 s.
            slept.append(True)

    monkeypatch.setenv("LOCKSTEP_CUDA_MODULE", str(tmp_path / "absent.so"))
    engine = load(device="auto", step_timeout=1.0, on_log=log)
    assert slept
    assert owned("engine_stats", engine).failure == NULL
