import random

import pytest

from streaming.storage import NotFoundError, TransientError
from streaming.storage.retry import with_retries


def failing(errors):
    def action():
        if errors:
            raise errors.pop(0)
        return "done"

    return action


def test_passing_faults_are_retried_after_growing_jittered_pauses():
    errors, heard, pauses = [TransientError(str(i)) for i in range(9)], [], []
    state = random.getstate()
    result = with_retries(failing(errors.copy()), 9, on_retry=heard.append, sleep=pauses.append)
    assert (result, heard) == ("done", errors)
    assert pauses[:6] == sorted(pauses[:6])
    assert len(set(pauses)) == 9
    assert max(pauses) <= 20
    assert random.getstate() == state


@pytest.mark.parametrize(("retries", "said"), [(0, "1 attempt"), (2, "3 attempts")])
def test_the_last_error_counts_the_attempts(retries, said):
    errors, pauses = [TransientError(f"fault {i}") for i in range(5)], []
    with pytest.raises(TransientError, match=rf"fault {retries} \(gave up after {said}\)"):
        with_retries(failing(errors), retries, sleep=pauses.append)
    assert (len(errors), len(pauses)) == (4 - retries, retries)


def test_a_lasting_fault_is_not_retried():
    with pytest.raises(NotFoundError):
        with_retries(failing([NotFoundError("gone")]), 5)
