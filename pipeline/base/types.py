"""Names for the types that all layers pass around."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = bytes | memoryview
