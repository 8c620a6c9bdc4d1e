"""Which samples a call of `explain` means."""

import itertools
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from pipeline.base import arguments, limits
from pipeline.base.errors import RangeError, UsageError
from pipeline.chain.explanation import Explanation, explained_row
from pipeline.chain.steps import Chain
from pipeline.loading import states

_PLANNED_TOGETHER = 4096  # neighbouring samples, since a stream orders all epochs between those of one plan
_WAYS = "pass resumed=(the checkpoint's training step, its iterator state), or ask the iterator with batches.explain()"


def of_samples(chain: Chain, given: Iterable[int], title: str = "") -> Explanation:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise UsageError(f"samples takes sample numbers, as in samples=range(800, 832), but is {given!r}.")
    listed = (
        given[: limits.BATCH_ROWS + 1]
        if isinstance(given, range)
        else list(itertools.islice(given, limits.BATCH_ROWS + 1))
    )
    if len(listed) > limits.BATCH_ROWS:
        raise UsageError(f"samples has more than the limit of {limits.BATCH_ROWS:,}. Ask for fewer at a time.")
    samples = [arguments.integer("A sample", sample, 0) for sample in listed]
    # The filler of a last batch may begin anywhere, if the run was resumed.
    if (last := max(samples, default=0)) >= (stop := min(chain.end, limits.SAMPLES) + chain.batch_size):
        raise RangeError(f"There is no sample {last:,}: the loader's end before {stop - chain.batch_size:,}.")
    planner, rows = chain.slice.planner, []
    for _, near in itertools.groupby(enumerate(samples), lambda entry: entry[1] // _PLANNED_TOGETHER):
        places, some = zip(*near, strict=True)
        plan = planner.plan_samples(np.array(some), chain.batch_size)
        rows += [explained_row(chain.read.outliner.component_of, plan, *own) for own in enumerate(places)]
    return Explanation(rows, title)


def of_batch(chain: Chain, first: int, name: str, caution: str = "") -> Explanation:
    if first >= chain.end:
        raise RangeError(f"{name} is past the loader's end.")
    samples = range(first, first + chain.batch_size)
    return of_samples(chain, samples, f"{name}: samples {first} to {samples[-1]}{caution}")


def of_step(chain: Chain, step: int, resumed: Any, restored_at: int | None) -> Explanation:
    """A state holds no training step and no batch size, so only `resumed` can say how a log counts after one.

    `restored_at` is the sample of the state that one of the loader's iterators was last given.
    """
    step, size, caution = arguments.integer("The training step", step, 0), chain.batch_size, ""
    if resumed is not None:
        return of_batch(chain, _first_sample_after(chain, step, resumed), f"Training step {step}")
    if restored_at is not None and restored_at != chain.end:
        steps_before, rest = divmod(restored_at - chain.shard.start_sample, size)
        if rest or steps_before < 0:
            raise UsageError(
                f"This loader's iterator was restored at sample {restored_at:,}, where none of its own batches of "
                f"{size} starts, so the run has had another batch size, and its steps are not the loader's. To say "
                f"which batch you mean, {_WAYS}."
            )
        if steps_before and not chain.read.is_stream:  # whose state does hold its batch size
            caution = f"\nThis takes the restored state to be of training step {steps_before}. If it is not, {_WAYS}."
    return of_batch(chain, chain.shard.map(step).first, f"Training step {step}", caution)


def _first_sample_after(chain: Chain, step: int, resumed: Any) -> int:
    if not isinstance(resumed, tuple | list) or len(resumed) != 2:
        raise UsageError(
            "resumed takes the training step at which the run went on and the iterator state that it went on from, as "
            f"in resumed=(5000, state), but is {resumed!r:.80}."
        )
    first_step = arguments.integer("The training step in `resumed`", resumed[0], 0)
    if isinstance(resumed[1], numbers.Integral):  # as for a run that went on with `start_sample`
        sample = arguments.integer("The sample in `resumed`", resumed[1], 0)
    else:
        sample = states.sample_of(resumed[1], chain.order_settings, chain.sources)
    if step < first_step:
        raise UsageError(
            f"Training step {step} came before the run was resumed at {first_step}, perhaps with another batch size. "
            "Ask a loader that has the batch size of that time."
        )
    return sample + (step - first_step) * chain.batch_size
