"""Saves an iterator beside the model with Orbax, so that any number of processes can restore it."""

import dataclasses
from typing import Any

import grain
import orbax.checkpoint as ocp

from pipeline.base.errors import UsageError
from pipeline.loading.state_files import read_state, write_state


class IteratorHandler(ocp.CheckpointHandler):
    """Orbax finds it through `IteratorSave` and `IteratorRestore`."""

    def save(self, directory: Any, args: "IteratorSave") -> None:
        # Orbax calls a synchronous handler before an asynchronous save returns, so the state cannot have moved on.
        write_state(directory, args.item.get_state())

    def restore(self, directory: Any, args: "IteratorRestore | None" = None) -> Any:
        state = read_state(directory)
        if args is None or args.item is None:
            return state
        args.item.set_state(state)
        args.item.start_prefetch()
        return args.item

    @classmethod
    def typestr(cls) -> str:
        return "pipeline.checkpoint.IteratorHandler"  # stored in checkpoints, so it must outlast any move


@dataclasses.dataclass
class IteratorSave(ocp.args.CheckpointArgs):
    """Saves an iterator's state beside the model, in a form that any number of processes can restore.

        manager.save(step, args=ocp.args.Composite(model=model_args, data=pipeline.IteratorSave(batches)))

    Args:
        item: The iterator that `iter(loader)` gave.
    """

    item: Any

    def __post_init__(self) -> None:
        if not hasattr(self.item, "get_state"):
            raise UsageError(f"IteratorSave takes the iterator that iter(loader) gave, not {self.item!r}.")


@dataclasses.dataclass
class IteratorRestore(ocp.args.CheckpointArgs):
    """Restores what `IteratorSave` or Grain's handler saved, whatever the number of processes was.

        manager.restore(step, args=ocp.args.Composite(data=pipeline.IteratorRestore(batches)))

    Args:
        item: The iterator whose state to set, in place. Without one, the restored value is the state.
    """

    item: Any = None


ocp.args.register_with_handler(IteratorHandler, for_save=True)(IteratorSave)
ocp.args.register_with_handler(IteratorHandler, for_restore=True)(IteratorRestore)


def _stand_in_for_grain(registry_class: Any) -> None:
    """Lets our arguments serve for an item that a trainer's own registry has given to Grain's handler.

    Orbax looks arguments up by their exact type, and has no other hook. Only look-ups that would fail are changed.
    """
    has, get = registry_class.has, registry_class.get
    grains = {IteratorSave: grain.checkpoint.CheckpointSave, IteratorRestore: grain.checkpoint.CheckpointRestore}

    def stands_in(registry: Any, item: str | None, args: Any) -> bool:
        return type(args) in grains and not has(registry, item, args) and has(registry, item, grains[type(args)])

    def has_handler(self: Any, item: str | None, args: Any) -> bool:
        return has(self, item, args) or stands_in(self, item, args)

    def get_handler(self: Any, item: str | None, args: Any) -> Any:
        return IteratorHandler() if stands_in(self, item, args) else get(self, item, args)

    registry_class.has, registry_class.get = has_handler, get_handler


_stand_in_for_grain(ocp.handlers.DefaultCheckpointHandlerRegistry)
