"""`cached_property` without its lock."""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11's has one lock for all instances, which a forked child can inherit held, and then hang on."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))
