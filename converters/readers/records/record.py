"""One record of a TFRecord or ArrayRecord file."""

from dataclasses import dataclass

from pipeline.base.errors import DataError


@dataclass
class Record:
    where: str
    size: int  # in the file
    data: bytes | bytearray | None = None
    problem: str | None = None

    def take(self) -> bytes | bytearray:
        """Hands the bytes over, so that they can be freed as soon as they are parsed."""
        data, self.data = self.data, None
        if data is None:
            raise DataError(str(self.problem))
        return data
