"""`--axes`: arrays that hold many episodes side by side, and the signs that the first axis is not time."""

import functools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from converters.model.episode import PIECE_BYTES
from converters.model.options import Options
from converters.model.refusals import Fix, Question
from converters.readers import timeline
from converters.readers.tables.table import DerivedArray, Items, Table, TableDescription, check_size, column
from converters.readers.timeline import ArrayInfo
from pipeline.base.errors import DataError

EPISODES = Fix("if the first axis counts episodes", axes="episode,step")
STEPS = Fix("if the first axis is time", axes="step")
STEP_FILES = Fix("if each file is one step", axes="none")
REVERSED = Fix("if the last axis is time", axes="reversed")
_INTERLEAVED = Fix("if the second axis counts episodes", axes="step,episode")

ONE_NUMBER = re.compile(r"(?i)(.*[/.])?(rew(ard)?s?|dones?|terminals?|timeouts?|discounts?|is_(first|last|terminal))")
ACTIONS = re.compile(r"(?i)(.*/)?(ac|act|action)s?")
LENGTHS = re.compile(r"(?i)(.*[/_])?(len(gth)?s?|n(um)?_?steps)")
_STEP_FILE = re.compile(r"(?i)/(step|frame)[_-]?[0-9]+\.\w+$")
_MOST_CAMERAS = 4
_MOST_JOINTS = 32
_FEW_ENVIRONMENTS = 8
_CHANNELS = (1, 3, 4)
_BLOCK_BYTES = 4 * PIECE_BYTES
_SMALLEST_BLOCK = 1 << 16


class _Batch:
    """An array with an axis of episodes. It reads many episodes at once, since their steps may be interleaved."""

    def __init__(self, array: Any, axis: int, budget: int) -> None:
        self.array, self.axis = array, axis
        episode_bytes = math.prod(array.shape) // max(array.shape[axis], 1) * array.dtype.itemsize
        self._at_once = max(budget // max(episode_bytes, 1), len(array.shape) == 1)
        self._first, self._block = -1, None

    def clip(self, episode: int) -> DerivedArray:
        shape = tuple(side for axis, side in enumerate(self.array.shape) if axis != self.axis)
        return DerivedArray(shape, self.array.dtype, functools.partial(self._read, episode))

    def _read(self, episode: int, steps: Any) -> Any:
        if not self._at_once:  # one episode alone is larger than a block
            own = slice(episode, episode + 1)
            return self.array[steps, own][:, 0] if self.axis else self.array[own, steps][0]
        first = episode - episode % self._at_once
        if first != self._first or self._block is None:
            own = slice(first, first + self._at_once)
            self._first, self._block = first, self.array[:, own].swapaxes(0, 1) if self.axis else self.array[own]
        return self._block[episode - first, ...][steps]


def _reversed(name: str, array: Any) -> DerivedArray:
    @functools.cache
    def whole() -> Any:
        check_size(name, array)
        return array[()].T

    return DerivedArray(array.shape[::-1], array.dtype, lambda steps: whole()[steps])


def entry_of(array: Any, number: int) -> Any:
    """What an array with an entry for each episode holds for one."""
    return array.items[number] if isinstance(array, Items) else _Batch(array, 0, 0).clip(number)


def time_first(table: Table, options: Options) -> Iterator[Table]:
    """Tables whose first axis is time. An array without the axis of episodes is shared by all."""
    if options.axes == "reversed":
        yield replace(table, arrays={n: _reversed(n, a) if a.shape[1:] else a for n, a in table.arrays.items()})
        return
    if not options.has_episode_axis or table.is_from_list:
        yield table
        return
    axis = str(options.axes).split(",").index("episode")
    wide = {
        name: ArrayInfo(array.shape[axis:], ArrayInfo.of(array).holds_frames)
        for name, array in table.arrays.items()
        if options.needs(name) and (len(array.shape) > 1 or (_is_ragged(array) and not axis))
    }
    if not wide:
        raise Question(f"--axes {options.axes} needs an array of two axes or more.", remedy="Leave it out.")
    if not (count := timeline.ranked_lengths(wide)[0]):
        raise DataError("its axis of episodes is empty.")
    _check_unpadded(table, wide, count, axis, options)
    total = max(sum(math.prod(array.shape) for array in table.arrays.values()), 1)
    places = {n: at for n, array in table.arrays.items() for at in (0, axis) if array.shape[at : at + 1] == (count,)}
    lists = {name: array for name, array in table.arrays.items() if isinstance(array, Items) and places.get(name) == 0}
    batches = {
        name: _Batch(array, places[name], _BLOCK_BYTES * math.prod(array.shape) // total + _SMALLEST_BLOCK)
        for name, array in table.arrays.items()
        if name in places and name not in lists
    }
    for episode in range(count):
        arrays = {**table.arrays, **{name: batch.clip(episode) for name, batch in batches.items()}}
        arrays |= {name: array.items[episode] for name, array in lists.items()}
        yield replace(table, where=f"{table.where}, episode {episode}", size=table.size // count, arrays=arrays)


def _is_ragged(array: Any) -> bool:
    return isinstance(array, Items) and array.is_ragged


def _check_unpadded(table: Table, wide: Mapping[str, ArrayInfo], count: int, axis: int, options: Options) -> None:
    room = min((table.arrays[name].shape[1 - axis] for name in wide if table.arrays[name].shape[1:]), default=0)
    for name, array in table.arrays.items():
        is_candidate = LENGTHS.fullmatch(name) and array.shape == (count,) and array.dtype.kind in "iu"
        is_open = not (
            options.has_boundary or options.is_per_episode(name) or any(map(_is_ragged, table.arrays.values()))
        )
        if is_candidate and is_open and (shortest := column(name, array).min()) < room - 1:
            raise Question(
                f"{name!r} holds {shortest}, so the episodes may be padded to their {room:,} steps.",
                fixes=[Fix("to end them there", episode_lengths=name), Fix("to keep all steps", per_episode=[name])],
            )


def check_first_is_time(table: Table, arrays: Mapping[str, Any], description: TableDescription) -> None:
    """Asks if these arrays, which agree on their first axis, have another plausible reading."""
    _check_ragged(table, arrays)
    name, widest = max(arrays.items(), key=lambda item: len(item[1].shape))
    may_be_step = len(description.inputs) > 1 and not (table.is_episode or description.lengths_vary)
    is_picture = ArrayInfo.of(widest).is_one_picture or (may_be_step and len(arrays) == 1 and _may_be_picture(widest))
    has_one_reward = len(widest.shape) == 1 and any(
        map(ONE_NUMBER.fullmatch, (name for name, own in table.arrays.items() if not own.shape))
    )
    if (is_picture and not table.is_episode) or (may_be_step and (has_one_reward or _STEP_FILE.search(table.where))):
        raise Question(f"{name!r} has the shape {widest.shape}, as one step might.", fixes=[STEP_FILES, STEPS])
    actions = [own.shape for name, own in arrays.items() if ACTIONS.fullmatch(name) and len(own.shape) == 2]
    wide = [shape for shape in actions if shape[1] > max(shape[0], _MOST_JOINTS) and not description.lengths_vary]
    if wide and all(own.shape[-1] == wide[0][1] for own in arrays.values()):
        raise Question(f"the actions have the shape {wide[0]}, as if time came last.", fixes=[REVERSED, STEPS])
    if _may_be_clips(arrays, widest, table.is_episode, description.lengths_vary):
        is_narrow = widest.shape[1] <= _FEW_ENVIRONMENTS < widest.shape[0]
        raise Question(
            f"{name!r} has the shape {widest.shape}, and nothing says which axis is time.",
            fixes=[*[EPISODES, _INTERLEAVED][:: -1 if is_narrow else 1], STEPS, *[STEP_FILES] * may_be_step],
        )


def _check_ragged(table: Table, arrays: Mapping[str, Any]) -> None:
    """Steps may hold lists of points or tokens, but then their actions do not vary in length."""
    ragged = [name for name, own in arrays.items() if _is_ragged(own) and len({i.shape[:1] for i in own.items}) > 1]
    has_steps = any(timeline.is_named_like_steps(name) for name in arrays if name not in ragged)
    has_lists = any(ACTIONS.fullmatch(name) or ONE_NUMBER.fullmatch(name) for name in ragged)
    if ragged and not table.is_episode and (has_lists or not has_steps):
        problem = f"{ragged[0]!r} holds arrays of different lengths, each of which may be an episode."
        raise Question(problem, fixes=[EPISODES, STEPS])


def _may_be_picture(array: Any) -> bool:
    sides = [side for side in array.shape if side not in _CHANNELS]
    smallest = 16 if len(array.shape) == 3 or array.dtype.kind == "u" else 96  # states are seldom as wide as depth is
    return len(sides) == 2 and len(array.shape) < 4 and min(sides) >= smallest and array.dtype.kind in "uf"


def _may_be_clips(arrays: Mapping[str, Any], widest: Any, is_episode: bool, lengths_vary: bool) -> bool:
    """Whether the second axis may count steps or episodes, and not joints, cameras or an image's rows."""
    shape, holds_frames = widest.shape, ArrayInfo.of(widest).holds_frames
    if len(shape) < 2 or not shape[0]:
        return False
    # Observations may have a step more than actions.
    alike = {name: own.shape for name, own in arrays.items() if own.shape[1:] and abs(own.shape[1] - shape[1]) <= 1}
    deep, is_long = [name for name, own in alike.items() if len(own) > 2], shape[1] > _MOST_CAMERAS
    is_exact = len({own[1] for own in alike.values()}) == 1
    if any(timeline.is_named_like_steps(name) for name in arrays if name not in alike):
        return False
    if holds_frames and len(shape) > 4 and is_long and len(arrays) > 1:
        return True
    is_video = (len(shape) == 4 and (shape[1] in _CHANNELS or shape[3] in _CHANNELS)) or (
        holds_frames and len(shape) == 3
    )
    if is_episode or (holds_frames and is_video):
        return False
    has_many_rewards = any(ONE_NUMBER.fullmatch(name) and own[1] > 1 for name, own in alike.items())
    if len(alike) > 1 and (has_many_rewards or (any(map(ACTIONS.fullmatch, deep)) and (is_exact or is_long))):
        return True
    if lengths_vary or is_video or not deep or not (is_long or holds_frames):
        return False
    if len(alike) > 1:
        return len(deep) > 1 or is_exact
    is_grid = len(shape) == 3 and shape[1] == shape[2]
    return is_long and not is_grid and (len(arrays) == 1 or holds_frames)
