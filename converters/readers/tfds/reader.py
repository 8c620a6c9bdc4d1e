"""Files of Examples that come with a schema, from their TFDS directory or from --schema."""

from collections.abc import Sequence

from converters.model.inputs import Catalogue, InputFile, Members
from converters.readers.example.layouts import ExampleLayout
from converters.readers.example.reader import ExampleReader, Samples
from converters.readers.records import arrayrecord, tfrecord
from converters.readers.tfds import catalogue, schema
from converters.readers.tfds.examples import Tfds


class TfdsReader(ExampleReader):
    kinds = (tfrecord.KIND, arrayrecord.KIND)
    accepts = (*ExampleReader.accepts, "schema")

    @classmethod
    def claims(cls, members: Members) -> bool:
        return members.kind in cls.kinds and members.schema is not None

    @classmethod
    def catalogue(cls, files: Sequence[InputFile]) -> Catalogue | None:
        return catalogue.find(files)

    def _choose_layout(self, members: Members) -> tuple[ExampleLayout, Samples]:
        leaves = schema.leaves(members.schema or {}, members.schema_file)
        return Tfds(leaves, self._by_step), self._sampled_examples()
