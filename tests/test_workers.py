"""The thread pool: order, failures, progress, and pieces that hand out pieces."""

import threading
import time

import pytest

from atlasfuse.runtime.workers import Workers

PATIENCE = 20  # seconds that a thread waits for another, before the test fails


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_nested_work_keeps_its_order_and_its_number_of_threads(threads):
    workers, seen, running, most = Workers(threads), [], set(), []

    def inner(pair):
        running.add(threading.get_ident())
        most.append(len(running))
        time.sleep(0.001)
        running.remove(threading.get_ident())
        return pair

    def outer(i):
        return Workers.current().map(inner, [(i, j) for j in range(i)])

    workers.progress = lambda *news: seen.append((threading.get_ident(), *news))
    with workers.as_current():
        assert workers.map(outer, range(9), "Work") == [[(i, j) for j in range(i)] for i in range(9)]
    assert max(most) <= threads
    assert seen == [(threading.get_ident(), "Work", done, 9) for done in range(1, 10)]
    assert Workers.current().threads == 1


@pytest.mark.parametrize("busy", [0, 1])
def test_a_thread_with_nothing_to_do_helps_the_one_that_is_left(busy):
    workers, both = Workers(2), threading.Barrier(2, timeout=PATIENCE)

    def piece(number):
        both.wait()
        return workers.map(lambda _: both.wait(), range(2)) if number == busy else []

    assert sorted(workers.map(piece, range(2))[busy]) == [0, 1]


def test_the_first_failure_in_order_is_raised_once_all_that_began_have_ended():
    failed, begun, ended = threading.Event(), [], []

    def piece(number):
        begun.append(number)
        if number == 0:
            assert failed.wait(PATIENCE)
            time.sleep(0.02)
        ended.append(number)
        failed.set()
        raise ValueError(number)

    workers = Workers(2)
    with pytest.raises(ValueError, match="0"):
        workers.map(piece, range(50))
    assert sorted(begun) == sorted(ended) == [0, 1]
    assert workers.map(abs, [-1, -2]) == [1, 2]


@pytest.mark.parametrize("interrupted", range(3))
def test_an_interrupt_in_any_piece_reaches_the_caller(interrupted):
    def piece(number):
        if number == interrupted:
            raise KeyboardInterrupt

    workers = Workers(3)
    with pytest.raises(KeyboardInterrupt):
        workers.map(lambda _: workers.map(piece, range(3)), range(4))


def test_a_stream_reads_only_a_little_ahead():
    source = iter(range(100))
    doubled = Workers(3).stream(lambda number: 2 * number, source)
    assert (next(doubled), next(source)) == (0, 3)
    assert list(doubled) == [2, 4, *range(8, 200, 2)]


def test_helpers_end_when_there_is_no_more_work():
    both = threading.Barrier(2, timeout=PATIENCE)
    used = Workers(2).map(lambda _: (both.wait(), threading.current_thread())[1], range(2))
    [helper] = set(used) - {threading.current_thread()}
    helper.join(PATIENCE)
    assert not helper.is_alive()
