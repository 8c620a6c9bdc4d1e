"""Slots, threads for calls that block, and interruptions."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.files import background
from pipeline.files.slots import ProcessSlots, StoreSlots
from tests.files.servers import until
from tests.helpers import run_python


async def fill(slots):
    """Asks for 300 slots, and gives the tasks that ask."""
    tasks = [asyncio.create_task(slots.take(turn, 0)) for turn in range(300)]
    await asyncio.sleep(0)
    return tasks


def test_one_store_gets_all_its_slots_and_silent_ones_leave_some_for_the_next():
    async def held():
        process = ProcessSlots(256)
        return [sum(task.done() for task in await fill(StoreSlots(process))) for _ in range(4)]

    first, *others = asyncio.run(held())
    assert first == 256 and all(others) and sum(others) <= 32


def test_slots_that_one_store_gives_back_go_to_another():
    async def held():
        process = ProcessSlots(256)
        first = StoreSlots(process)
        for task in await fill(first):
            task.cancel()
        waiting = await fill(StoreSlots(process))
        first.give_back(256)
        await asyncio.sleep(0)
        return [turn for turn, task in enumerate(waiting) if task.done()]

    assert asyncio.run(held()) == list(range(256))


def test_calls_that_block_share_a_bounded_number_of_threads(gate):
    threads = set()

    def call():
        threads.add(threading.current_thread())
        return gate.wait()

    job = background.BackgroundJob(lambda: background.together([background.in_thread(call) for _ in range(300)]))
    until(lambda: len(threads) > background.MOST_THREADS // 2)
    gate.set()
    assert job.result() == [True] * 300
    assert len(threads) <= background.MOST_THREADS


def test_calls_that_hang_make_way_and_their_threads_end(gate, monkeypatch):
    monkeypatch.setattr(background, "_HUNG_AFTER", 0.01)
    threads = []

    def hang():
        threads.append(threading.current_thread())
        gate.wait()

    jobs = [background.BackgroundJob(lambda: background.in_thread(hang)) for _ in range(background.MOST_THREADS)]
    until(lambda: len(threads) > background.MOST_THREADS // 2)
    for job in jobs:
        job.cancel()
    assert background.run(lambda: background.in_thread(abs, -1)) == 1
    background.run(lambda: asyncio.sleep(0.05))
    gate.set()
    until(lambda: not any(thread.is_alive() for thread in threads))


def test_an_interrupted_thread_stops_waiting_and_may_ask_for_no_more():
    begun, ended = threading.Event(), threading.Event()

    async def for_ever():
        begun.set()
        try:
            await asyncio.sleep(60)
        finally:
            ended.set()

    with ThreadPoolExecutor(1) as pool:
        thread, waiting = pool.submit(threading.current_thread).result(), pool.submit(background.run, for_ever)
        assert begun.wait(30)
        background.interrupt(iter([thread]))
        later = pool.submit(background.run, for_ever), pool.submit(background.BackgroundJob(for_ever).result)
        for outcome in (waiting, *later):
            with pytest.raises(InterruptedError):
                outcome.result(30)
    assert ended.wait(30)
    assert background.run(lambda: asyncio.sleep(0, "others go on")) == "others go on"


@pytest.mark.parametrize(
    ("name", "end", "seconds", "outcome"),
    [
        ("grain-prefetch", "pass", 60, "InterruptedError"),
        ("own", "sys.last_value = KeyboardInterrupt()", 60, "InterruptedError"),
        ("own", "pass", 0.2, "None"),
    ],
)
def test_exit_waits_only_for_reads_that_are_still_wanted(name, end, seconds, outcome):
    code = f"""
        import asyncio, sys, threading
        from pipeline.files import background
        from concurrent.futures import ThreadPoolExecutor
        background.interrupt([threading.Thread()])
        print(threading.active_count())
        read = ThreadPoolExecutor(1, {name!r}).submit(background.run, lambda: asyncio.sleep({seconds}))
        read.add_done_callback(lambda read: print(repr(read.exception()).partition("(")[0]))
        {end}
    """
    assert run_python(code).out.split() == ["1", outcome]
