"""No background thread dies unseen, and no long wait is silent."""

import threading
import time

from filelock import FileLock

from agentenv_gym.host import threads, waiting
from tests.support import eventually


def test_an_error_in_a_thread_is_logged(caplog):
    threads.start("example", lambda: 1 / 0).join()
    assert "'example' failed: division by zero" in caplog.text and "Traceback" in caplog.text


def test_repeated_work_goes_on_after_errors_which_are_logged_once(caplog):
    divisors = [1, 0, 0, 0]
    threads.repeat("example", lambda: 1 / divisors.pop() < 1, lambda: None).join()
    assert divisors == [] and caplog.text.count("'example' failed") == 1


def test_a_long_wait_is_logged_and_one_that_has_ended_is_not(caplog):
    with waiting.reported("something quick", after=0.5):
        pass
    with waiting.reported("something slow", after=0.6):
        assert eventually(lambda: "Still waiting for something slow" in caplog.text, 60)
    assert "quick" not in caplog.text


def test_a_lock_is_reported_while_it_is_waited_for_and_not_while_it_is_held(tmp_path):
    def waits():
        return [wait.what for wait in waiting._waits.copy() if wait.what == "the other"]

    def hold():
        with waiting.locked(tmp_path / "lock", "the other"):
            seen.append(waits())

    seen, thread = [], threading.Thread(target=hold)
    with FileLock(tmp_path / "lock"):
        thread.start()
        assert eventually(waits, 60)
        time.sleep(0.1)
        assert seen == []
    thread.join()
    assert seen == [[]]
