"""Measure one peer, or environment steps without learning, and print JSON: python -m benchmarks.peers NAME."""

import importlib
import json
import time
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
import tyro

from benchmarks.run import CURVE_POINTS, Result, compute_curve
from ppo_clip import Args

WARM_UP_STEPS = 4096  # two iterations, which include JAX's compilation


def measure_env(env_id: str, seconds: float) -> Result:
    env = gym.make(env_id)
    env.reset(seed=0)
    actions, step_count, start_time = [env.action_space.sample() for _ in range(1000)], 0, time.perf_counter()
    while time.perf_counter() < start_time + seconds:
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        step_count += len(actions)
    return {"rate": step_count / (time.perf_counter() - start_time)}


def build_model(library: str, env_id: str, vector_env: str | None, seed: int) -> Any:
    """With vector_env, the peer gets ppo_clip's batch shape; without it, its own defaults."""
    from stable_baselines3.common import env_util, vec_env

    algorithm = getattr(importlib.import_module(library), "TRPO" if library == "sb3_contrib" else "PPO")
    if not vector_env:
        return algorithm("MlpPolicy", env_id, seed=seed, device="cpu")
    torch.set_num_threads(1)
    options = {"start_method": "fork"} if vector_env == "SubprocVecEnv" else {}
    envs = env_util.make_vec_env(
        env_id, Args.num_envs, vec_env_cls=getattr(vec_env, vector_env), vec_env_kwargs=options
    )
    shape = {"n_steps": Args.num_steps, "batch_size": Args.num_envs * Args.num_steps // Args.num_minibatches}
    return algorithm("MlpPolicy", envs, n_epochs=Args.update_epochs, device="cpu", **shape)


def measure_steady_rate(model: Any, seconds: float) -> Result:
    model.learn(WARM_UP_STEPS)
    first_step, start_time = model.num_timesteps, time.perf_counter()
    while time.perf_counter() < start_time + seconds:
        model.learn(1, reset_num_timesteps=False)  # one whole iteration
    return {"rate": (model.num_timesteps - first_step) / (time.perf_counter() - start_time)}


def measure_curve(model: Any, target_return: float) -> Result:
    """Train until an interval's training return reaches target_return, or for as many steps as the scripts take."""
    torch.set_num_threads(1)
    (monitor,), curve = model.get_env().envs, list[float]()
    while len(curve) < CURVE_POINTS and max(curve, default=-np.inf) < target_return:
        end_step = Args.total_timesteps * (len(curve) + 1) // CURVE_POINTS
        model.learn(end_step - model.num_timesteps, reset_num_timesteps=False)
        steps, returns = np.cumsum(monitor.get_episode_lengths()), monitor.get_episode_rewards()
        curve.append(compute_curve(steps, returns, np.ones(len(returns)), Args.total_timesteps)[len(curve)])
    return {"curve": curve}


def main(
    name: Literal["env", "stable_baselines3", "sb3_contrib", "sbx"],
    /,
    env_id: str = "Hopper-v4",
    vector_env: Literal["DummyVecEnv", "SubprocVecEnv"] | None = None,
    seconds: float = 8,
    seed: int = 1,
    target_return: float | None = None,
) -> None:
    if name == "env":
        result = measure_env(env_id, seconds)
    elif target_return is None:
        result = measure_steady_rate(build_model(name, env_id, vector_env, seed), seconds)
    else:
        result = measure_curve(build_model(name, env_id, vector_env, seed), target_return)
    print(json.dumps(result))


if __name__ == "__main__":
    tyro.cli(main)
