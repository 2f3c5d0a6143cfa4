"""Requests run on threads that are used again."""

import itertools
import operator
import os
import threading

import pytest

from ingest.cancellation import from_own_thread, is_cancelled
from tests.support.running import PATIENCE, wait_until


def result_of(function):
    [result] = from_own_thread(map(operator.call, [function]), lambda: None)
    return result


def test_calls_in_turn_share_a_few_threads_and_no_cancellation():
    seen = [result_of(lambda: (threading.current_thread(), is_cancelled())) for _ in range(200)]
    assert len({thread for thread, _ in seen}) < 50
    assert not any(cancelled for _, cancelled in seen)


def test_a_call_that_was_left_holds_up_no_other():
    def leave():
        raise TimeoutError

    answered = threading.Event()
    with pytest.raises(TimeoutError):
        next(from_own_thread(map(answered.wait, [PATIENCE]), leave))
    assert result_of(answered.is_set) is False
    answered.set()


def test_only_a_few_items_are_taken_ahead_and_none_after_the_end():
    def numbers():
        try:
            for number in itertools.count():
                taken.append(number)
                yield number
        finally:
            ended.set()

    taken, ended = [], threading.Event()
    items = from_own_thread(numbers(), lambda: None)
    assert next(items) == 0
    wait_until(lambda: len(taken) >= 3)
    items.close()
    assert ended.wait(PATIENCE)
    assert len(taken) <= 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_waits_for_no_thread_of_its_parent():
    waits = itertools.count()

    def give_up_in_time():
        if next(waits) > 200:
            os._exit(1)

    for _ in range(5):
        result_of(int)
    if not (child := os.fork()):
        os._exit(next(from_own_thread([7], give_up_in_time)))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
