"""`SliceWindows`."""

from collections.abc import Mapping

import grain

from pipeline.base import arguments
from pipeline.chain.combinations import check_combination, checked_goals
from pipeline.chain.plan import Plan, Rows
from pipeline.chain.planners import Planner, Sampling, StreamPlanner, WindowPlanner
from pipeline.sampling.goals import Goal
from pipeline.sampling.streams import STREAM
from pipeline.sampling.window import Window, as_window
from pipeline.sources.exclusion import Ids, excluding
from pipeline.sources.mixture import Mixture, components_of
from pipeline.sources.source import EpisodeSource


class SliceWindows(grain.transforms.Map):
    """Maps `Rows` to their `Plan`, without reading a step. It is the second link of a loader's chain.

        plans = grain.MapDataset.range(1000).map(pipeline.ShardRows(32)).map(pipeline.SliceWindows(source, 16, seed=1))

    Args:
        source: An `EpisodeSource` or a `Mixture`.
        window: A `Window`, or its length.
        seed: Decides all that is random, in later transforms too.
        sampling: "episode", "window", "tile" or "stream", as for a `Loader`.
        shuffle: False keeps the episodes and windows in order.
        num_epochs: After so many, all rows are filler.
        goals: A `Goal` by name.
        exclude: The ids of episodes to do without, as for a `Loader`.
    """

    def __init__(
        self,
        source: EpisodeSource | Mixture,
        window: int | Window,
        *,
        seed: int = 0,
        sampling: str = "episode",
        shuffle: bool = True,
        num_epochs: int | None = None,
        goals: Mapping[str, Goal] | None = None,
        exclude: Ids | None = None,
    ) -> None:
        source = excluding(source, exclude)
        windows, goals = [part.window or as_window(window) for part in components_of(source)], checked_goals(goals)
        check_combination(source, windows, sampling, goals, num_epochs)
        how = Sampling(
            sampling,
            arguments.integer("seed", seed),
            arguments.boolean("shuffle", shuffle),
            None if num_epochs is None else arguments.integer("num_epochs", num_epochs, 1),
        )
        self.planner: Planner = (
            StreamPlanner(source, windows[0], how) if sampling == STREAM else WindowPlanner(source, windows, goals, how)
        )
        self.epoch_size = None if isinstance(source, Mixture) else self.planner.epoch_size
        self.num_samples = self.planner.num_samples

    def map(self, element: Rows) -> Plan:
        """The plan of some rows.

            plan = pipeline.SliceWindows(source, 16).map(rows)

        Args:
            element: What `ShardRows` gave.
        """
        return self.planner.plan(element)
