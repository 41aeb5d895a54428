"""Train Stable-Baselines3's default PPO on Hopper-v4 until a target return: python -m benchmarks.race."""

from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import psutil

from benchmarks.run import REPORT_SEEDS, append_result, compute_hash, read_results
from benchmarks.speed import measure_peer

TARGET_RETURN = 2500
ARGUMENTS = {seed: f"stable_baselines3 --target-return {TARGET_RETURN} --seed {seed}" for seed in REPORT_SEEDS[:3]}


def compute_key(seed: int) -> str:
    return compute_hash(ARGUMENTS[seed], version("stable-baselines3"))


def read_curves() -> dict[int, list[float]]:
    curves = {result["key"]: result["curve"] for result in read_results("race")}
    return {seed: curves[key] for seed in ARGUMENTS if (key := compute_key(seed)) in curves}


def run_peer(seed: int) -> None:
    append_result("race", {"key": compute_key(seed), "seed": seed, "curve": measure_peer(ARGUMENTS[seed])["curve"]})


if __name__ == "__main__":
    with ThreadPoolExecutor(psutil.cpu_count()) as pool:
        list(pool.map(run_peer, ARGUMENTS.keys() - read_curves()))
