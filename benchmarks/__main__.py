import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import (
    augmenting,
    buckets,
    combining,
    conversion,
    epochs,
    lerobot,
    linking,
    packets,
    photos,
    remote,
    report,
    robots,
    sampling,
    scale,
    soak,
    tars,
    tensors,
    video,
)
from benchmarks.harness import ENVIRONMENT, Settings

CASES = {
    "epochs": epochs.fine_tuning,
    "linked": linking.linked,
    "video": video.cached,
    "zstd": video.zstd,
    "kept": packets.kept,
    "encoded": packets.encoded,
    "hour": packets.long_video,
    "combined": combining.combined,
    "buckets": buckets.nine,
    "sampling": sampling.ways,
    "cold": video.cold,
    "disk": video.disk,
    "rlds": robots.rlds,
    "augmented": augmenting.augmented,
    "live": augmenting.live,
    "small": robots.small,
    "torch": tensors.beside_numpy,
    "long": scale.long_episodes,
    "steady": scale.steady,
    "open": scale.many_episodes,
    "gil": scale.gil,
    "convert": conversion.raw,
    "photos": photos.million,
    "tars": tars.converting,
    "lerobot": lerobot.converting,
    "remote": remote.latency,
    "soak": soak.soak,
    "dataset": video.own_dataset,
}


def main():
    memory = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Run with nothing else running.")
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument(
        "--video", action="append", default=[], help="take frames from this file, not a made-up texture"
    )
    parser.add_argument("--dataset", help="a converted dataset, for the case 'dataset'")
    parser.add_argument("--warm", type=Path, default=Path(memory), help="a tmpfs with 6 GB free")
    parser.add_argument(
        "--disk", type=Path, default=Path("."), help="a folder on a disk, for 'cold', 'epochs' and 'linked'"
    )
    parser.add_argument(
        "--samples",
        type=Path,
        default=os.environ.get("EPISODE_SAMPLES"),
        help="the public samples, for 'epochs' and 'linked'",
    )
    parser.add_argument("--peers", metavar="PYTHON", help="a Python that has LeRobot and Lance, for 'epochs'")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="per contender and round")
    parser.add_argument("--scale", type=float, default=1, help="of the amount of data")
    given = parser.parse_args()
    if unknown := set(given.cases) - set(CASES):
        parser.error(f"unknown case {min(unknown)!r}; choose from {', '.join(CASES)}")
    os.environ.update(ENVIRONMENT)
    settings = Settings(
        given.warm,
        given.disk,
        given.video,
        given.dataset,
        given.rounds,
        given.seconds,
        given.scale,
        given.samples,
        given.peers,
    )
    results = []
    for name in given.cases or CASES:
        for result in CASES[name](settings):
            print(report.markdown(result), flush=True)
            results.append(result)
            report.save(results, given.out, [Path(path).name for path in given.video] or "made up")
    print(f"The table, JSON and chart are in {given.out}.")


if __name__ == "__main__":
    main()
