"""Time the scripts beside their peers, on an otherwise idle machine: python -m benchmarks.speed ppo."""

import json
import signal
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, Literal

import gymnasium as gym
import psutil
import torch
import tyro

from benchmarks.run import (
    PARALLEL,
    ROOT,
    SCRIPTS,
    SINGLE_PROCESS,
    Job,
    Result,
    append_result,
    compute_scripts_key,
    measure_job,
)

Trials = Iterator[tuple[str, Callable[[], Result]]]
PREVIOUS_RELEASE = "0af56ae"
ONE_CORE, TWO_CORES = "env.step alone, one core", "env.step alone, two cores"
TUNED_PEERS = {
    f"{name} PPO, our batch shape, {vector_env}": f"{library} --vector-env {vector_env}"
    for name, library in (("Stable-Baselines3", "stable_baselines3"), ("SBX", "sbx"))
    for vector_env in ("DummyVecEnv", "SubprocVecEnv")
}
PEER_COMPARISONS = {  # on Hopper-v4: the scripts, their peers, and the simulator's limit
    "ppo": (("ppo_clip", "ppo_kl"), {"Stable-Baselines3 PPO": "stable_baselines3", **TUNED_PEERS}, TWO_CORES),
    "trpo": (("trpo",), {"sb3-contrib TRPO": "sb3_contrib"}, TWO_CORES),
    "simple": (SINGLE_PROCESS, {}, ONE_CORE),
}
TASK_STEPS = {"CartPole-v1": 60_000, "HalfCheetah-v5": 64_000, "Humanoid-v5": 12_000}
NOISE = "benchmarks.envs:Noise-v0"
SCALING = {
    "base": ("", 40_960),
    "10 times the steps": ("", 409_600),
    "10 times the batch": ("--num-steps 640", 102_400),
    "10 times the observation": ("""--env-kwargs '{"shape": [1000]}'""", 40_960),
}


def read_previous_source(job: Job) -> str:
    return subprocess.check_output(["git", "show", f"{PREVIOUS_RELEASE}:{job.script}.py"], cwd=ROOT, encoding="utf-8")


def measure_peer(arguments: str, process_count: int = 1) -> Result:
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.peers", *arguments.split()]
    outputs = ThreadPoolExecutor().map(partial(subprocess.check_output, cwd=ROOT), [command] * process_count)
    results = [json.loads(output) for output in outputs]
    return results[0] | {"rate": sum(result.get("rate", 0) for result in results)}


def measure_whole_process(job: Job) -> Result:
    result = measure_job(job)
    append_result("training", {"key": job.compute_key()} | result)  # the worker count does not affect learning
    return result | {"rate": result["steps"] / result["seconds"]}


def measure_steady_state(
    job: Job, steps: int, num_workers: int = 2, process_count: int = 1, source: str = ""
) -> Result:
    flags = f"--total-timesteps {steps} --eval-episodes 0" + f" --num-workers {num_workers}" * (job.script in PARALLEL)
    results = list(
        ThreadPoolExecutor().map(partial(measure_job, extra_flags=flags, source=source), [job] * process_count)
    )
    return results[0] | {"rate": sum(result["steady_steps_per_second"] for result in results)}


def measure_relative_speed(job: Job) -> Result:
    """Run the previous release and the current script in alternating 2-second slices, so drift affects both alike."""
    seconds, processes = [0.0, 0.0], []
    with TemporaryDirectory() as directory:
        for index, source in enumerate([read_previous_source(job), job.read_source()]):
            (script := Path(directory, f"script{index}.py")).write_text(source, "utf-8")
            command = [sys.executable, "-W", "ignore", script, *job.get_arguments()]
            processes.append(psutil.Popen(command, cwd=directory, stdout=subprocess.DEVNULL))
            processes[-1].suspend()
        while running := [index for index, process in enumerate(processes) if process.poll() is None]:
            for index in running:
                seconds[index] += run_time_slice(processes[index], 2)
    if any(process.returncode for process in processes):
        raise RuntimeError(f"{job} failed")
    return {"rate": 100 * seconds[0] / seconds[1]}


def run_time_slice(process: psutil.Popen, timeout: float) -> float:
    def send_signal(number: int) -> None:
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    start_time = time.perf_counter()
    send_signal(signal.SIGCONT)
    try:
        process.wait(timeout)
    except psutil.TimeoutExpired:
        send_signal(signal.SIGSTOP)
    return time.perf_counter() - start_time


def measure_acting(source: str, batch_size: int | None = None) -> Result:
    script: Any = sys.modules.setdefault("timed_script", ModuleType("timed_script"))
    exec(source, vars(script))
    env = gym.make("Hopper-v5")
    agent, (obs, _) = script.Agent(env, script.Args()).requires_grad_(False), env.reset(seed=0)
    act = partial(agent, torch.tensor(obs).repeat(batch_size, 1)) if batch_size else partial(agent.act, obs)
    return {"rate": 2000 * (batch_size or 1) / timeit.timeit(act, number=2000)}


def iterate_peer_trials(part: str, seed: int) -> Trials:
    scripts, peers, limit = PEER_COMPARISONS[part]
    yield limit, partial(measure_peer, "env", process_count=2 if limit == TWO_CORES else 1)
    for name, arguments in peers.items():
        yield name, partial(measure_peer, arguments)
    for script in scripts:
        yield script, partial(measure_whole_process, Job(script, "Hopper-v4", seed=seed))


def iterate_task_trials(seed: int) -> Trials:
    for env_id, steps in TASK_STEPS.items():
        yield f"{env_id}, {ONE_CORE}", partial(measure_peer, f"env --env-id {env_id} --seconds 2")
        for script in SCRIPTS:
            measure = partial(measure_steady_state, job := Job(script, env_id, seed=seed), steps)
            yield f"{env_id}, {script}", measure
            yield f"{env_id}, {script} at {PREVIOUS_RELEASE}", partial(measure, source=read_previous_source(job))
    job = Job("ppo_clip", "Hopper-v5")
    yield "agent.act(obs)", partial(measure_acting, job.read_source())
    yield f"agent.act(obs) at {PREVIOUS_RELEASE}", partial(measure_acting, read_previous_source(job))
    yield "agent(obs), rows in batches of 1,024", partial(measure_acting, job.read_source(), 1024)


def iterate_scaling_trials(seed: int) -> Trials:
    for name, (flags, steps) in SCALING.items():
        yield name, partial(measure_steady_state, Job("ppo_clip", NOISE, flags, seed), steps)
    measure = partial(measure_steady_state, Job("ppo_clip", "Hopper-v4", seed=seed), 61_440)
    yield "Hopper-v4, one worker", partial(measure, num_workers=1)
    yield "Hopper-v4, two workers", measure
    yield "Hopper-v4, two concurrent runs with two workers each, summed", partial(measure, process_count=2)


def iterate_regression_trials(seed: int) -> Trials:
    yield "ppo_clip", partial(measure_relative_speed, Job("ppo_clip", "Hopper-v4", seed=seed))


def iterate_device_trials(seed: int) -> Trials:
    mlp_sizes = [*(("HalfCheetah-v5", width) for width in (64, 128, 256, 512)), ("Humanoid-v5", 64)]
    jobs = {
        f"{script}, {env_id}, {width} × {width}": Job(script, env_id, f"--hidden-sizes {width} {width}", seed)
        for script in ("ppo_clip", "trpo")
        for env_id, width in mlp_sizes
    }
    for size in 10, 84:
        flags = f"""--image-shape {size} {size} 4 --env-kwargs '{{"shape": [{size}, {size}, 4]}}'"""
        jobs[f"ppo_clip, CNN recipe, {size} × {size} × 4"] = Job("ppo_clip", NOISE, flags, seed, "A CNN for pixels")
    for name, job in jobs.items():
        for device in "cpu", "cuda":
            device_job = Job(job.script, job.env_id, f"{job.flags} --device {device}", seed, job.recipe)
            yield f"{name}, {device}", partial(measure_steady_state, device_job, 6144 if job.recipe else 12_288)


PARTS: dict[str, tuple[tuple[str, ...], Callable[[int], Trials]]] = {  # the timed scripts, and the trials
    **{part: (scripts, partial(iterate_peer_trials, part)) for part, (scripts, *_) in PEER_COMPARISONS.items()},
    "tasks": (SCRIPTS, iterate_task_trials),
    "scaling": (("ppo_clip",), iterate_scaling_trials),
    "regression": (("ppo_clip",), iterate_regression_trials),
    "devices": (("ppo_clip", "trpo"), iterate_device_trials),
}


def main(
    part: Literal["ppo", "trpo", "simple", "tasks", "scaling", "regression", "devices"], /, repeats: int = 3
) -> None:
    """Use two cores (taskset -c 0,1). The repeats are interleaved, so that drift affects all trials alike."""
    scripts, iterate_trials = PARTS[part]
    header = {"key": compute_scripts_key(scripts), "part": part, "start_time": round(time.time())}
    fields = {"rate", "first_update_seconds", "peak_mb"}
    fields |= {"curve", "curve_seconds"} if part == "ppo" else set()
    for seed in range(1, repeats + 1):
        for name, measure in iterate_trials(seed):
            result = {field: value for field, value in measure().items() if field in fields}
            append_result("speed", header | {"name": name, "seed": seed} | result)
            print(f"{name}: {result['rate']:,.0f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
