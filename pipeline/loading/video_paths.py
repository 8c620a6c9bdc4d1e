"""Opens the dataset behind the paths that the drop-in loaders are given: a directory, or a list of its shards."""

from pipeline.base import arguments
from pipeline.base.errors import NotFoundError, UsageError, some
from pipeline.files.location import Location
from pipeline.files.paths import Paths, locate_all
from pipeline.sources.source import EpisodeSource
from pipeline.store.format import history, names


def open_videos(paths: Paths, frame: tuple[int, int, int]) -> EpisodeSource:
    """Opens the one dataset that the paths make up, and checks its frames' shape."""
    frame_text = "x".join(str(arguments.integer("The frame size", side, 1)) for side in frame)
    source = _open(paths, frame_text)
    arguments.choice("field", "video", source.fields)
    video = source.fields["video"]
    if video.type_name != f"uint8:{frame_text}" or not video.per_step:
        raise UsageError(
            f"image_h, image_w and image_c ask for uint8 frames of {frame_text}, but {source.path} holds {video}. Pass "
            "the stored size, or convert again with --resize."
        )
    return source


def _open(paths: Paths, frame_text: str) -> EpisodeSource:
    files = locate_all(paths)
    if not files:
        raise UsageError("paths is empty. Pass a converted directory, or the list of all its shard files.")
    if all(names.SHARD.fullmatch(file.name) for file in files):
        return EpisodeSource(_directory_of(files))
    if len(files) == 1 and (stat := files[0].stat()) and stat.is_dir:
        return EpisodeSource(files[0])
    raise _no_dataset(files, frame_text)


def _no_dataset(files: list[Location], frame_text: str) -> UsageError:
    if missing := [file for file in files if "*" not in file.path and not file.exists()]:
        return NotFoundError(f"{some(missing)} does not exist. Pass a converted directory, or all its shard files.")
    if any((file / names.MANIFEST).exists() for file in files[:2]):
        return UsageError("paths names more than one dataset. To train on several, use Loader with a Mixture.")
    shape = f" --field video=uint8:{frame_text}" if "array_record" in files[0].name else ""
    return UsageError(
        "These files are not converted yet. Run this once, then pass its --out directory as paths:\n"
        f"{history.convert_command(files)}{shape}"
    )


def _directory_of(files: list[Location]) -> Location:
    """The dataset whose shards these are, all of them."""
    directories = {file.parent for file in files}
    if len(directories) > 1:
        raise UsageError(f"paths has shards of several datasets ({some(directories)}). Use Loader with a Mixture.")
    directory = directories.pop()
    given, shards = {file.name for file in files}, {shard.name for shard in history.read_dataset(directory).shards}
    if given - shards:
        raise UsageError(f"{some(sorted(given - shards))} is no shard of {directory}. Pass the directory itself.")
    if shards - given:
        raise UsageError(
            f"paths lists {len(given)} of the {len(shards)} shards of {directory}. Pass them all: hosts take their own "
            "rows, and EpisodeSource(...).split(...) holds out a part for Loader."
        )
    return directory
