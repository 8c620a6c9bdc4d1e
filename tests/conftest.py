import os
from pathlib import Path

import hypothesis
import pytest

# Before any library is imported, so that none of them looks for a cloud.
os.environ.update(JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="3", NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(GCE_METADATA_HOST="127.0.0.1:9", GCE_METADATA_IP="127.0.0.1:9")

from tests.helpers import LENGTHS, ROOT, write_coded
from tests.warm import WarmPython

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("quick", max_examples=100, derandomize=True, **_COMMON)
hypothesis.settings.register_profile("long", max_examples=int(os.environ.get("FUZZ_EXAMPLES", 1)), **_COMMON)
hypothesis.settings.load_profile("long" if "FUZZ_EXAMPLES" in os.environ else "quick")


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Episodes in which every value encodes (episode, step), in several shards."""
    return write_coded(tmp_path_factory.mktemp("coded"), LENGTHS, shard_size=20_000)


@pytest.fixture(scope="session")
def long_enough(source):
    return source.select(source.lengths >= 4)


@pytest.fixture(scope="session")
def python():
    """Starts processes that have JAX, Grain and Orbax imported already."""
    with WarmPython("pipeline.loading.loader", "pipeline.checkpoint", "orbax.checkpoint.experimental.v1") as warm:
        yield warm


@pytest.fixture(scope="session")
def samples():
    folder = Path(os.environ.get("EPISODE_SAMPLES", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public sample files are absent")
    return folder


@pytest.fixture(scope="session")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture(scope="session")
def tfds(tf):
    import tensorflow_datasets

    tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled = True
    return tensorflow_datasets
