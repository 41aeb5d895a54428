"""The training jobs behind each table, and their runner: python -m benchmarks.run scores."""

import ast
import hashlib
import importlib
import itertools
import json
import platform
import shlex
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, Literal

import numpy as np
import psutil
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.recipes import ROOT, apply_recipes

Result = dict[str, Any]
RESULTS = ROOT / "benchmarks" / "results"
SINGLE_PROCESS = ("vpg_actor_critic", "reinforce_baseline", "reinforce")
PARALLEL = ("ppo_clip", "ppo_kl", "trpo")
SCRIPTS = PARALLEL + SINGLE_PROCESS
TASKS = ("Hopper-v4", "Walker2d-v4", "HalfCheetah-v4", "Ant-v4", "Humanoid-v4")
REPORT_SEEDS, TUNING_SEEDS = (1, 2, 3, 4, 5), (11, 12, 13)
CURVE_POINTS = 50
FRACTIONS = np.arange(1, CURVE_POINTS + 1) / CURVE_POINTS


@dataclass(frozen=True)
class Job:
    script: str
    env_id: str
    flags: str = ""
    seed: int = 1
    recipe: str = ""  # a section of docs/modifying.md to apply to ppo_clip.py

    def get_arguments(self) -> list[str]:
        return ["--env-id", self.env_id, "--seed", str(self.seed), *shlex.split(self.flags)]

    def read_source(self) -> str:
        return apply_recipes(self.recipe) if self.recipe else (ROOT / f"{self.script}.py").read_text("utf-8")

    def compute_key(self) -> str:
        """Hash the resolved Args and the code. Comments and the spelling of the flags do not affect it."""
        args = tyro.cli(importlib.import_module(self.script).Args, args=self.get_arguments())
        return compute_hash(repr(args), ast.dump(ast.parse(self.read_source())))


def with_seeds(job: Job, seeds: Iterable[int] = REPORT_SEEDS) -> list[Job]:
    return [replace(job, seed=seed) for seed in seeds]


SCORES = {
    (task, script): with_seeds(Job(script, task), REPORT_SEEDS[: 5 if script in PARALLEL else 3])
    for task, script in itertools.product(TASKS, SCRIPTS)
    if script in PARALLEL or task in TASKS[:3]
}
HELD_OUT_FLAGS = dict.fromkeys(["Acrobot-v1", "Hopper-v5", "LunarLander-v3", "MountainCar-v0"], "") | {
    "MountainCarContinuous-v0": "--init-std 1 --total-timesteps 2e5",
    "Swimmer-v4": "--gamma 0.9999 --gae-lambda 1",
}
HELD_OUT = {
    (task, f"ppo_clip {flags}".strip()): with_seeds(Job("ppo_clip", task, flags), REPORT_SEEDS[:3])
    for task, flags in HELD_OUT_FLAGS.items()
}
ABLATIONS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "advantage normalization": {"recipe": "Unnormalized advantages"},
    "reward scaling": {"flags": "--no-norm-reward"},
    "observation normalization": {"flags": "--no-norm-obs"},
    "LayerNorm and SiLU": {"flags": "--no-layer-norm"},
    "SOAP": {"flags": "--optimizer adam"},
    "the bound penalty": {"flags": "--bound-coef 0"},
    "the initial σ": {"flags": "--init-std 1"},
    "γ and λ": {"flags": "--gamma 0.99 --gae-lambda 0.95"},
    "the larger learning rate": {"flags": "--learning-rate 3e-4"},
    "more actors, larger minibatches": {"flags": "--num-envs 1 --num-steps 2048 --num-minibatches 32"},
}
ABLATION = {
    (task, name): with_seeds(
        Job("ppo_clip", task, f"--total-timesteps 3e5 {edit.get('flags', '')}", recipe=edit.get("recipe", "")),
        TUNING_SEEDS,
    )
    for task in ("HalfCheetah-v4", "Hopper-v4")
    for name, edit in ABLATIONS.items()
}
OBJECTIVE_METHODS = {  # script, flags, and the score in Table 1 of Schulman et al. (2017)
    "no clipping": ("ppo_clip", "--optimizer adam --clip-coef inf", -0.39),
    "clipping at 0.2": ("ppo_clip", "--optimizer adam", 0.82),
    "adaptive KL at 0.01": ("ppo_kl", "--optimizer adam --target-kl 0.01", 0.74),
    "fixed β = 3": ("ppo_kl", "--optimizer adam --no-adaptive-beta --beta 3", 0.72),
}
OBJECTIVES = {
    (task, name): with_seeds(Job(script, task, flags), REPORT_SEEDS[:3])
    for task in ("HalfCheetah-v4", "InvertedDoublePendulum-v4", "Reacher-v4")
    for name, (script, flags, _) in OBJECTIVE_METHODS.items()
}
SOAP = {
    (task, name): with_seeds(Job("ppo_clip", task, flags), range(11, 16))
    for task in ("HalfCheetah-v4", "Hopper-v4")
    for name, flags in {"Adam": "--optimizer adam", "SOAP": ""}.items()
}
GRIDS = {"scores": SCORES, "soap": SOAP, "held-out": HELD_OUT, "ablation": ABLATION, "objectives": OBJECTIVES}
MOUNTAIN_CAR = "--init-std 1 --gamma 0.995 --gae-lambda 0.95 --num-envs 16 --num-steps 256 --total-timesteps 2e5"
COMPARISONS: dict[str, dict[str, tuple[Job, str, list[float]]]] = {  # method: job, flags, last flag's values
    "optimizers": {
        name: (Job("reinforce_baseline", "CartPole-v1", "--total-timesteps 6e4"), flags, rates)
        for name, flags, rates in [
            ("SGD", "--optimizer sgd --learning-rate", [0.003, 0.01, 0.03, 0.1, 0.3, 1.0]),
            ("Adam", "--learning-rate", [0.003, 0.01, 0.03, 0.1]),
        ]
    },
    "natural": {
        name: (Job(script, "MountainCarContinuous-v0", MOUNTAIN_CAR), flags, [0.001, 0.003, 0.01])
        for name, script, flags in [
            ("vanilla", "vpg_actor_critic", "--critic-epochs 4 --learning-rate"),
            ("natural", "trpo", "--no-line-search --target-kl"),
        ]
    },
}


def compute_hash(*texts: str) -> str:
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:16]


def compute_scripts_key(scripts: Iterable[str]) -> str:
    return compute_hash(*(Job(script, "CartPole-v1").compute_key() for script in scripts))


def read_results(name: str) -> list[Result]:
    path = RESULTS / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()] if path.exists() else []


def append_result(name: str, result: Result) -> None:
    versions = {package: version(package) for package in ("torch", "gymnasium", "mujoco", "numpy")}
    platform_info = {"python": platform.python_version(), "cpu_count": psutil.cpu_count(), **versions}
    RESULTS.mkdir(exist_ok=True)
    with open(RESULTS / f"{name}.jsonl", "a", encoding="utf-8") as file:
        file.write(json.dumps(result | {"platform": platform_info}) + "\n")


def measure_process(command: list[str]) -> Result:
    """Run a command to its end. Memory is the largest sum of its processes' resident sets."""
    with TemporaryFile("w+") as output:
        start_time, peak_bytes = time.time(), 0
        process = psutil.Popen(command, stdout=output, stderr=output, cwd=ROOT)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                peak_bytes = max(peak_bytes, sum(x.memory_info().rss for x in [process, *process.children()]))
                process.wait(2)  # sampling more often would slow the run
        seconds = time.time() - start_time
        output.seek(0)
        if process.returncode:
            raise RuntimeError(f"{shlex.join(command)} failed:\n{output.read()}")
    return {"start_time": start_time, "seconds": round(seconds, 2), "peak_mb": round(peak_bytes / 1e6)}


def compute_curve(steps: Any, returns: Any, weights: Any, total_steps: int, point_count: int = CURVE_POINTS) -> list:
    """Return the mean episode return in each of point_count equal intervals, or None if no episode ended in it."""
    intervals = np.ceil(np.array(steps) * point_count / total_steps).astype(int) - 1
    sums, counts = (np.bincount(intervals, x, point_count) for x in (np.multiply(returns, weights), weights))
    return [round(total / count, 1) if count else None for total, count in zip(sums, counts, strict=True)]


def measure_job(job: Job, extra_flags: str = "", source: str = "") -> Result:
    """Train through the command line. extra_flags must not affect a result that is saved under the job's key."""
    with TemporaryDirectory() as directory:
        script, run_dir = Path(directory, f"{job.script}.py"), f"{directory}/run"
        script.write_text(source or job.read_source(), "utf-8")
        flags = [*job.get_arguments(), *extra_flags.split(), "--run-dir", run_dir]
        result = asdict(job) | measure_process([sys.executable, str(script), *flags])
        events = EventAccumulator(run_dir, {"scalars": 0}).Reload()
    scalars, start_time = {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}, result.pop("start_time")
    steps, seconds = np.array([(x.step, x.wall_time - start_time) for x in scalars["charts/SPS"]]).T
    returns, counts = scalars.get("charts/episodic_return", []), scalars.get("charts/episodes", [])
    episodes = [x.step for x in returns], [x.value for x in returns], [x.value for x in counts], int(steps[-1])
    return result | {
        "steps": int(steps[-1]),
        "first_update_seconds": round(seconds[0], 2),
        "steady_steps_per_second": round((steps[-1] - steps[0]) / (seconds[-1] - seconds[0])),
        "training_return": compute_curve(*episodes, point_count=10)[-1],
        "deterministic_return": next((round(x.value, 1) for x in scalars.get("eval/episodic_return", [])), None),
        "curve": compute_curve(*episodes),
        "curve_seconds": np.interp(FRACTIONS * steps[-1], steps, seconds).round(1).tolist(),
    }


def find_results(jobs: list[Job]) -> list[Result]:
    """Return the saved results of these jobs. Raise KeyError if one has no result for the current code."""
    results = {result["key"]: result for result in read_results("training")}
    return [results[job.compute_key()] for job in jobs]


def find_missing_jobs(jobs: list[Job]) -> dict[str, Job]:
    """Return the jobs that have no result for the current code, by key."""
    saved_keys = {result["key"] for result in read_results("training")}
    return {key: job for job in jobs if (key := job.compute_key()) not in saved_keys}


def run_missing_jobs(jobs: list[Job]) -> list[Result]:
    def run_job(key: str, job: Job) -> None:
        result = measure_job(job, "--num-workers 1" if job.script in PARALLEL else "")
        append_result("training", {"key": key} | result)
        print(job.script, *job.get_arguments(), "training return:", result["training_return"], flush=True)

    missing = find_missing_jobs(jobs)
    with ThreadPoolExecutor(psutil.cpu_count()) as pool:
        list(pool.map(run_job, missing, missing.values()))
    return find_results(jobs)


def interpolate_curve(result: Result) -> np.ndarray:
    """Fill the intervals in which no episode ended. Those before the first episode stay NaN."""
    returns = np.array(result["curve"], float)
    return np.interp(FRACTIONS, FRACTIONS[~np.isnan(returns)], returns[~np.isnan(returns)], left=np.nan)


def compute_average_return(result: Result) -> float:
    """Average over steps. Skipping the empty intervals would underweight the batches of long episodes."""
    return float(np.nanmean(interpolate_curve(result)))


def compare_methods(name: str, get_results: Any = find_results) -> dict[str, tuple[float, list[Result]]]:
    """Return each method's best candidate on the tuning seeds, with its results on the report seeds."""
    comparison = {}
    for method, (job, flag, candidates) in COMPARISONS[name].items():
        jobs = {value: replace(job, flags=f"{job.flags} {flag} {value}") for value in candidates}
        tuning_results = {value: get_results(with_seeds(jobs[value], TUNING_SEEDS[:2])) for value in candidates}
        best = max((sum(map(compute_average_return, x)), value) for value, x in tuning_results.items())[1]
        comparison[method] = best, get_results(with_seeds(jobs[best]))
    return comparison


def main(
    name: Literal["scores", "soap", "held-out", "ablation", "objectives", "optimizers", "natural"],
    /,
    scripts: tuple[str, ...] = SCRIPTS,
    envs: tuple[str, ...] = (),
) -> None:
    """Train the jobs that have no result for the current code, one per core. scripts and envs filter a grid."""
    if name in COMPARISONS:
        compare_methods(name, run_missing_jobs)
    else:
        jobs = [job for cell in GRIDS[name].values() for job in cell if job.script in scripts]
        run_missing_jobs([job for job in jobs if job.env_id in envs or not envs])


if __name__ == "__main__":
    tyro.cli(main)
