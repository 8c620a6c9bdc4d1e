"""The codecs that hold values of any type: raw, LZ4 and Zstandard."""

import abc
import itertools

import imagecodecs
import numpy as np

from pipeline.base import buffers, limits
from pipeline.base.dtypes import ValueType
from pipeline.base.errors import DataError
from pipeline.base.types import Array, Bytes
from pipeline.store.codecs import packing
from pipeline.store.codecs.base import PayloadError, Payloads, SingleValueCodec, Wanted

SIZE_BYTES = 4  # a value whose size varies starts with that size


class General(SingleValueCodec):
    """A record is the bytes of some steps or, where their size varies, one packed value."""

    joins_records = False  # whether records that lie end to end decompress in one call

    @abc.abstractmethod
    def _compress(self, data: Bytes) -> Bytes: ...

    @abc.abstractmethod
    def _decompress(self, data: Bytes, out: Array) -> int:
        """Returns the number of bytes written. `out` bounds what a payload can expand to."""

    def encode(self, kind: ValueType, steps: Array, quality: int = 0) -> Bytes:
        if kind.is_fixed:
            return self._compress(steps.reshape(-1).view(np.uint8).data)
        packed = packing.pack(steps[0, ...], kind)
        return len(packed).to_bytes(SIZE_BYTES, "little") + self._compress(packed)

    def decode_value(self, kind: ValueType, payload: Bytes, out: Array, slot: int) -> None:
        packed = payload[SIZE_BYTES:]
        if self.compresses:
            size = int.from_bytes(payload[:SIZE_BYTES], "little")
            limits.check("The size in bytes of one value", size, limits.VALUE_BYTES + 4 * limits.NESTING)
            plain = np.empty(size, np.uint8)
            if size:
                self._fill(packed, plain)
            packed = plain.data
        packing.unpack(packed, kind, out, slot)

    def decode(self, kind: ValueType, payloads: Payloads, wanted: Wanted, out: Array) -> None:
        if not kind.is_fixed:
            super().decode(kind, payloads, wanted, out)
            return
        target = out.reshape(len(out), -1).view(np.uint8)
        total = int(payloads.steps.sum())
        firsts = payloads.steps.cumsum() - payloads.steps
        if np.array_equal(wanted.steps, np.arange(total)):  # each step once and in order, so nothing has to move
            self._expand(payloads, wanted.slots[firsts], target)
            return
        plain = buffers.scratch(total * target.shape[1]).reshape(total, target.shape[1])
        self._expand(payloads, firsts, plain)
        low, high = wanted.slots[0], wanted.slots[-1] + 1
        if high - low == len(wanted.slots):
            plain.take(wanted.steps, axis=0, out=target[low:high], mode="clip")  # the default mode copies twice
        else:
            target[wanted.slots] = plain[wanted.steps]

    def _expand(self, payloads: Payloads, places: Array, target: Array) -> None:
        """Decompresses record `i` to the rows of `target` from `places[i]` on, in as few calls as the codec allows."""
        ends = places + payloads.steps
        joined = (places[1:] == ends[:-1]) & self.joins_records
        cuts = [0, *((~joined).nonzero()[0] + 1).tolist(), len(places)]
        edges, lows, highs = payloads.edges.tolist(), places.tolist(), ends.tolist()

        def expand(first: int, stop: int) -> None:
            try:
                self._fill(payloads.data[edges[first] : edges[stop]], target[lows[first] : highs[stop - 1]].ravel())
            except DataError as error:
                raise PayloadError(str(error), first) from error

        for first, stop in itertools.pairwise(cuts):
            try:
                expand(first, stop)
            except PayloadError:
                for record in range(first, stop):  # to find the one at fault
                    expand(record, record + 1)
                raise

    def _fill(self, data: Bytes, out: Array) -> None:
        try:
            size = self._decompress(data, out)
        except (RuntimeError, ValueError) as error:
            raise DataError(f"A {self.name} record cannot be decompressed: {error}.") from error
        if size != len(out):
            raise DataError(f"A {self.name} record holds {size:,} bytes in place of {len(out):,}.")


class Raw(General):
    name = "raw"
    compresses = False

    def _compress(self, data: Bytes) -> Bytes:
        return data

    def _decompress(self, data: Bytes, out: Array) -> int:
        out[: len(data)] = np.frombuffer(data, np.uint8)
        return len(data)


class Lz4(General):
    name = "lz4"

    def _compress(self, data: Bytes) -> Bytes:
        return bytes(imagecodecs.lz4_encode(data))

    def _decompress(self, data: Bytes, out: Array) -> int:
        return len(imagecodecs.lz4_decode(data, out=out))


class Zstd(General):
    name = "zstd"
    joins_records = True

    def _compress(self, data: Bytes) -> Bytes:
        return bytes(imagecodecs.zstd_encode(data, level=3))

    def _decompress(self, data: Bytes, out: Array) -> int:
        return len(imagecodecs.zstd_decode(data, out=out))
