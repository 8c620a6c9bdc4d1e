"""Each case runs in a fresh process, whose threads, descriptors and stderr are its own."""

import signal

import pytest

from tests.helpers import finish, run_python, write_coded

pytestmark = pytest.mark.stress

SETUP = """
        import gc, itertools, multiprocessing, os, resource, sys, threading, time, psutil, pipeline
        from tests.helpers import digest, take
        source = pipeline.EpisodeSource(sys.argv[1])
        def make(epochs, **settings):
            return pipeline.Loader(source, 1, 8, num_epochs=epochs, shard_index=0, shard_count=1, **settings)
        loader = make(16, num_threads=3)  # 26 batches; each new iterator of an endless one would plan hundreds
        def usage():
            return threading.active_count(), psutil.Process().num_fds()
"""


def test_iterators_leave_nothing_behind(python, source):
    code = """
        baseline = usage()
        for turn in range(200):
            iterator = iter(loader)
            take(iterator, turn % 3)
            if turn % 4 == 0:
                iterator.close()
                assert usage() == baseline, (turn, usage(), baseline)
            elif turn % 4 == 1:
                iterator.cycle = iterator
            del iterator
            if turn % 4 == 1:
                gc.collect()
        gc.collect()
        assert usage() == baseline, (usage(), baseline)
        for batch in loader:
            break
        assert usage() == baseline
        assert all(digest(a) == digest(b) for a, b in take(zip(loader, loader), 15))
        assert usage() == baseline
        left_open = iter(loader)
        next(left_open)
    """
    assert python.run(SETUP + code, source.path).err == ""


def test_forked_and_spawned_children_carry_on(python, source):
    code = """
        import warnings
        warnings.filterwarnings("ignore", "This process")
        iterator = iter(loader)
        next(iterator)
        expected = [digest(loader.batch_at(step)) for step in (1, 2)]
        for _ in range(10):
            if not (child := os.fork()):
                os._exit(list(map(digest, take(iterator, 2))) != expected or iterator.close() is not None)
            assert os.waitpid(child, 0)[1] == 0
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert digest(pool.apply(loader.batch_at, (2,))) == expected[1]
        assert list(map(digest, take(iterator, 2))) == expected
    """
    assert python.run(SETUP + code, source.path).err == ""


def test_a_wrapped_iterator_that_outlives_the_modules_ends_quietly(source):
    code = """
        os.kept = iter(loader.map(pipeline.nest)), list(sys.modules.values())  # Python empties os after our modules
        next(os.kept[0])
    """
    assert run_python(SETUP + code, source.path).err == ""


def test_ctrl_c_keeps_the_state_and_exits(python, source):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
        def slow(sample):
            time.sleep(0.02)
            return sample
        iterator = iter(make(None, transforms=[slow]))
        found = []
        try:
            found.append(next(iterator))
            print(flush=True)
            while True:
                found.append(next(iterator))
        except KeyboardInterrupt:
            assert iterator.sample == 8 * iterator.stats().batches
            step = iterator.stats().batches
            assert digest(next(iterator)) == digest(make(None).batch_at(step))
    """
    with python.start(SETUP + code, source.path) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert finish(process).err == ""


def test_interrupts_at_any_moment_change_no_batch_and_let_the_process_end(python, source):
    code = """
        import random, signal
        expected, armed = [digest(loader.batch_at(step)) for step in range(len(loader))], False
        def interrupt(*arguments):
            if armed:
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        sys.unraisablehook = lambda error: None  # an interrupt inside a finalizer is lost
        iterator, first = iter(loader), loader.iter_from(0).get_state()
        for _ in range(400):
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
                while iterator.sample < 8 * 20:
                    next(iterator)
                armed = False
            except (KeyboardInterrupt, RuntimeError):  # the latter is threading's, if a thread was just starting
                armed = False
            step = iterator.sample // 8
            assert digest(next(iterator)) == expected[step]
            if step > 12 or random.random() < 0.5:
                iterator.set_state(first)
    """
    python.run(SETUP + code, source.path)


def test_many_shards_and_sources_stay_under_the_descriptor_limit(python, tmp_path):
    code = """
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        mixture = pipeline.Mixture({str(i): pipeline.EpisodeSource(sys.argv[1]) for i in range(8)})
        for batch in take(pipeline.Loader(mixture, 1, 64, num_threads=4, provenance=True), 30):
            assert (batch["code"][:, 0] // 1000 == batch["_episode"] + 1).all()
    """
    assert python.run(SETUP + code, write_coded(tmp_path, [2] * 100, shard_size=1).path).err == ""
