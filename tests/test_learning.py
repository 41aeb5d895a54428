"""Every script trains to a return. LEARNING_SEEDS, LEARNING_DEVICE and LEARNING_FULL=1 select the runs."""

import os

import numpy as np
import pytest
from gymnasium.spaces import Box

import ppo_clip
import ppo_kl
import reinforce
import reinforce_baseline
import trpo
import vpg_actor_critic
from envs import Bandit
from helpers import PARALLEL, SCRIPTS

LITERAL_ALGORITHM_3 = dict(num_envs=1, num_steps=1, critic_epochs=1, gae_lambda=0, optimizer="sgd", anneal_lr=False)
LITERAL_ALGORITHM_3 |= dict(layer_norm=False, norm_obs=False, norm_reward=False, learning_rate=1e-3)
CUSTOM_ENVS = {  # the best action is 0.9; an error of 0.03 scores -0.0009
    "NearBound": lambda: Bandit(Box(-1, 1, (1,)), lambda obs, action: -(float(action[0] - 0.9) ** 2)),
}
CASES = [  # script, environment, total_timesteps, overrides, threshold
    (reinforce, "CartPole-v1", 500_000, {}, 475),
    (reinforce_baseline, "CartPole-v1", 150_000, {}, 475),
    (vpg_actor_critic, "CartPole-v1", 80_000, {}, 475),
    (trpo, "CartPole-v1", 80_000, {}, 475),
    (ppo_clip, "CartPole-v1", 50_000, {}, 475),
    (ppo_kl, "CartPole-v1", 50_000, {}, 475),
    (reinforce, "InvertedPendulum-v5", 200_000, {}, 500),
    (reinforce_baseline, "InvertedPendulum-v5", 100_000, {}, 500),
    (vpg_actor_critic, "Pendulum-v1", 250_000, {}, -200),
    (trpo, "Pendulum-v1", 200_000, {"gamma": 0.95}, -200),
    (ppo_clip, "Pendulum-v1", 200_000, {}, -200),
    (ppo_kl, "Pendulum-v1", 200_000, {}, -200),
    (vpg_actor_critic, "CartPole-v1", 10_000, LITERAL_ALGORITHM_3, 50),
    (ppo_clip, "NearBound", 300_000, {}, -0.0009),
]
FULL_CASES = [  # more than an hour of one core per seed
    *[(script, "CartPole-v1", 1_000_000, {}, 475) for script in SCRIPTS],
    *[(script, "InvertedDoublePendulum-v5", 1_000_000, {}, 9000) for script in PARALLEL],
    *[(script, "NearBound", 1_000_000, {}, -0.0009) for script in SCRIPTS],
    (reinforce, "Pendulum-v1", 2_500_000, {"gamma": 0.95, "init_std": 1, "num_envs": 32}, -300),
    (reinforce_baseline, "Pendulum-v1", 800_000, {"gamma": 0.95}, -200),
]


@pytest.mark.learning
@pytest.mark.parametrize("seed", os.getenv("LEARNING_SEEDS", "1").split())
@pytest.mark.parametrize(
    ("script", "env_id", "total_timesteps", "overrides", "threshold"),
    FULL_CASES if os.getenv("LEARNING_FULL") else CASES,
    ids=lambda value: getattr(value, "__name__", None),
)
def test_return_reaches_the_threshold(script, env_id, total_timesteps, overrides, threshold, seed):
    settings = {"seed": int(seed), "device": os.getenv("LEARNING_DEVICE", "cpu"), "eval_episodes": 0}
    args, make_env = (
        script.Args(env_id, total_timesteps=total_timesteps, **settings, **overrides),
        CUSTOM_ENVS.get(env_id),
    )
    agent = script.train(args, make_env)
    episodes = {"Pendulum-v1": 50, "InvertedDoublePendulum-v5": 30}.get(env_id, 10)  # their initial states vary widely
    assert np.mean(script.evaluate(agent, script.create_env(args, make_env), episodes)) >= threshold
