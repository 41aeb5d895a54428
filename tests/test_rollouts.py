"""What reaches the update: episode boundaries, spaces, statistics and seeds, with one process or several."""

import math
import os
import random
import signal
import socket
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import nn

import ppo_clip
import reinforce
from envs import Bandit, Counter, Faulty
from helpers import (
    BOOTSTRAPPING,
    PARALLEL,
    SCRIPTS,
    SHORT_PENDULUM,
    get_flat_parameters,
    get_rollout_setting,
    observe_updates,
    parametrize_scripts,
    read_checkpoint,
    read_events,
    read_scalars,
    read_values,
    record_batches,
    run_python_checked,
    train_bandit,
    train_small,
    wait_until,
)

UNNORMALIZED = {"norm_obs": False, "norm_reward": False}


def record_envs(envs, **options):
    return lambda: envs.append(Counter(**options)) or envs[-1]


# ---- Transitions ----


@parametrize_scripts(ppo_clip)
@pytest.mark.parametrize("num_steps", [5, 8], ids=["last step", "inner step"])
@pytest.mark.parametrize(("terminate_at", "truncate_at", "target"), [(None, 5, 5.5), (5, None, 1), (5, 5, 1)])
def test_only_termination_stops_bootstrapping(script, monkeypatch, num_steps, terminate_at, truncate_at, target):
    batches = record_batches(script, monkeypatch)
    train_small(script, lambda: Counter(terminate_at, truncate_at), num_steps=num_steps, **UNNORMALIZED)
    _, targets = script.compute_gae(nn.Flatten(0), batches[0], gamma=0.9, gae_lambda=0.95)  # V(s) = s
    assert targets.view(4, num_steps)[:, 4].tolist() == pytest.approx([target] * 4)


def test_every_transition_is_real_and_counted(script, monkeypatch):
    batches, envs = record_batches(script, monkeypatch), []
    train_small(script, record_envs(envs, terminate_at=3), run_dir="run", **UNNORMALIZED)
    for batch in batches:
        assert torch.equal(batch.next_obs, batch.obs + 1)
        assert torch.equal(batch.terminated, batch.next_obs[:, 0] == 3)
        is_last_of_env = torch.arange(1, len(batch.obs) + 1) % (len(batch.obs) // 4) == 0
        assert torch.equal(batch.segment_end, batch.terminated | is_last_of_env)
    assert max(read_scalars("charts/SPS")) == sum(env.step_count for env in envs) == read_checkpoint()["step"] == 96
    assert set(read_values("charts/episodic_length")) == {3}
    assert sum(read_values("charts/episodes")) == 32
    assert all(env.closed for env in envs)


def test_logged_returns_are_raw(script):
    train_small(script, lambda: Counter(truncate_at=3), run_dir="run", eval_episodes=2)
    assert set(read_values("charts/episodic_return")) == {3}
    assert read_scalars("eval/episodic_return") == {96: 3}


@pytest.mark.filterwarnings("ignore:.*share")
def test_reused_observation_array_is_copied(script, monkeypatch):
    batches = record_batches(script, monkeypatch)
    train_small(script, lambda: Counter(terminate_at=3, reuse_array=True), **UNNORMALIZED)
    assert (batches[0].obs[:3, 0].tolist(), batches[0].next_obs[:3, 0].tolist()) == ([0, 1, 2], [1, 2, 3])


def test_update_starts_from_the_policy_that_acted(script, monkeypatch):
    """Every ratio is 1, although the parameters and the statistics both change between batches."""
    log_probs, ratios, sample = {}, [], torch.distributions.Independent.sample

    def record_sample(pi):
        actions = sample(pi)
        log_probs.update(zip(actions[:, 0].tolist(), pi.log_prob(actions).tolist(), strict=True))
        return actions

    def record_ratios(policy, batch):
        old_log_probs = torch.tensor([log_probs[action] for action in batch.action[:, 0].tolist()])
        ratios.extend((policy(batch.obs).log_prob(batch.action) - old_log_probs).exp().tolist())

    monkeypatch.setattr(torch.distributions.Independent, "sample", record_sample)
    observe_updates(script, monkeypatch, record_ratios)
    train_small(script, **SHORT_PENDULUM, total_timesteps=320)
    assert ratios == pytest.approx([1] * 320, abs=1e-4)


@parametrize_scripts(*BOOTSTRAPPING)
@pytest.mark.parametrize(
    "settings",
    [
        {"num_envs": 1, "num_steps": 1, "num_minibatches": 1, "total_timesteps": 5},
        {"num_envs": 1, "num_steps": 65, "num_minibatches": 64, "total_timesteps": 66},
        {"num_envs": 16, "num_steps": 128, "total_timesteps": 100},
    ],
    ids=["batch of one", "minibatch of one", "total below one batch"],
)
def test_tiny_batches_train(script, settings):
    assert 0 < get_flat_parameters(train_small(script, **settings).policy.net[-1]).norm() < math.inf


@pytest.mark.parametrize("norm_obs", [True, False])
@pytest.mark.parametrize("field", ["reward", "obs"])
def test_non_finite_value_from_the_environment_stops_the_run(script, field, norm_obs):
    with pytest.raises(script.RunError, match=f"{field} is not finite after step 29"):
        train_small(script, lambda: Faulty(field), num_envs=1, total_timesteps=1000, norm_obs=norm_obs, run_dir="run")
    assert 290 <= read_checkpoint()["step"] < 300
    assert get_flat_parameters(script.load("run", Counter())).isfinite().all()


@parametrize_scripts(*SCRIPTS)
def test_divergence_stops_the_run_and_is_not_saved(script, monkeypatch):
    observe_updates(script, monkeypatch, lambda policy, batch: batch.obs.fill_(math.nan))
    with pytest.raises(script.RunError, match="not finite at step 0"):
        train_small(script, lambda: Counter(terminate_at=8), run_dir="run")
    assert get_flat_parameters(script.load("run", Counter())).isfinite().all()


def test_evaluation_without_a_time_limit_ends():
    class ConstantAgent:
        def act(self, obs, deterministic):
            return 0

    assert ppo_clip.evaluate(ConstantAgent(), Counter(), episodes=1) == [30_000]


def test_missing_time_limit_raises():
    with pytest.raises(reinforce.RunError, match="max_episode_steps"):
        train_small(reinforce, Counter, num_envs=1, hidden_sizes=(), norm_obs=False)
    env_kwargs = {"terminate_at": None, "max_episode_steps": 20}
    train_small(reinforce, env_id="envs:ns/Counter-v0", env_kwargs=env_kwargs, run_dir="run")
    assert read_values("charts/episodic_length")[0] == 20


# ---- Statistics ----


def test_statistics_cover_every_step(script):
    settings = {"gamma": 0.5, "num_envs": 1, "total_timesteps": 168, "anneal_lr": False}
    agent = train_small(script, lambda: Counter(truncate_at=3), **settings, run_dir="run")
    assert (agent.obs_moments.mean.item(), agent.obs_moments.var.item()) == pytest.approx((1, 2 / 3))
    # The discounted return restarts after a truncation too.
    assert read_checkpoint()["return_moments"]["mean"].item() == pytest.approx((1 + 1.5 + 1.75) / 3)


@pytest.mark.parametrize(("anneal_lr", "expected_mean"), [(True, 1 / 9), (False, 1 / 2)])
def test_observation_statistics_are_annealed(script, anneal_lr, expected_mean):
    class Shift(gym.Env):  # two batches of one 20-step episode: zeros, then ones
        observation_space, action_space, episode_index = Box(0, 2, (1,)), Discrete(2), -1

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.episode_index, self.step_count = self.episode_index + 1, 0
            return np.float32([self.episode_index]), {}

        def step(self, action):
            self.step_count += 1
            return np.float32([self.episode_index]), 0.0, self.step_count == 20, False, {}

    settings = {"num_envs": 1, "total_timesteps": 40} | get_rollout_setting(script, 20)
    agent = train_small(script, Shift, **settings, anneal_lr=anneal_lr)
    assert agent.obs_moments.mean.item() == pytest.approx(expected_mean)
    assert agent.obs_moments.var.item() == pytest.approx(expected_mean * (1 - expected_mean))


@pytest.mark.parametrize(("low", "high"), [(0, 1e-9), (-1e9, 1e9), (1e9, 1e9 + 1)])
def test_observations_at_any_scale(script, low, high):
    def make_env():
        space = Box(low, high, (1,), np.float64)
        return Bandit(Discrete(2), lambda obs, action: float(action == (obs[0] > (low + high) / 2)), space)

    agent = train_bandit(script, make_env, total_timesteps=3000)
    assert [agent.act(np.array([low + (high - low) * fraction])) for fraction in (0.1, 0.9)] == [0, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_of_a_constant_feature_does_not_change_the_action(script, dtype):
    def make_env():  # in float64, the feature varies in its last bits, as a simulator's constants do
        space = Box(np.array([-1, 0.1], dtype), np.array([1, 0.1 + 1e-16], dtype), dtype=dtype)
        return Bandit(Box(-1, 1, (1,)), lambda obs, action: -abs(float(action[0] - obs[0])), space)

    agent = train_small(script, make_env, total_timesteps=320)
    actions = [agent(torch.tensor([[0.5, 0.1]], dtype=x)).item() for x in (torch.float32, torch.float64)]
    assert actions[0] == actions[1] == agent.act([0.5, 0.1]) != agent.act([-0.5, 0.1])


def test_humanoid_acts_the_same_on_float32_observations():
    agent, env = train_small(ppo_clip, env_id="Humanoid-v4", total_timesteps=320), gym.make("Humanoid-v4")
    obs, _ = env.reset(seed=0)
    for _ in range(10):
        assert agent.act(obs.astype(np.float32)) == pytest.approx(agent.act(obs), abs=1e-5)
        obs, *_ = env.step(agent.act(obs))


@pytest.mark.parametrize("outlier_episode", [1, 30])
def test_one_outlier_per_environment_does_not_stop_learning(script, outlier_episode):
    class Outlier(gym.Env):
        observation_space, action_space, episode_count = Box(0, 1e4, (1,)), Discrete(2), 0

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.episode_count, self.answer = self.episode_count + 1, self.np_random.integers(2)
            return np.float32([1e4 if self.episode_count == outlier_episode else self.answer]), {}

        def step(self, action):
            return np.float32([0]), float(action == self.answer), True, False, {}

    agent = train_bandit(script, Outlier)
    assert [agent.act([0]), agent.act([1])] == [0, 1]
    assert agent.obs_moments.var < 3


# ---- Spaces ----

FLOAT32_MAX = np.finfo(np.float32).max
BEST_ACTIONS = {  # none is the action of an untrained policy
    "Discrete from -1": (Discrete(3, start=-1), 1),
    "MultiDiscrete": (MultiDiscrete([[2, 4]], start=[[5, -2]]), [[6, 0]]),
    "MultiBinary": (MultiBinary([2, 2]), [[1, 0], [0, 1]]),
    "far from zero": (Box(100, 200, (1,)), [175]),
    "asymmetric matrix": (Box(np.array([[-1.0], [0]]), np.array([[30.0], [40]]), dtype=np.float64), [[5], [40]]),
    "infinite": (
        Box(np.float32([-np.inf, 3, -FLOAT32_MAX]), np.float32([np.inf, np.inf, FLOAT32_MAX])),
        [-0.5, 3.5, 0.5],
    ),
    "integers": (Box(0, 4, (1,), np.uint8), [3]),
}


@pytest.mark.parametrize("case", BEST_ACTIONS)
def test_bandit_reaches_its_best_action(script, case):
    space, best_action = BEST_ACTIONS[case]
    is_scaled = isinstance(space, Box) and space.dtype.kind == "f" and space.is_bounded()
    unit = (space.high - space.low) / 2 if is_scaled else 1

    def compute_error(action):
        return np.abs((action - np.array(best_action)) / unit)

    def make_env():
        return Bandit(space, lambda obs, action: 0.5 - compute_error(action).mean())

    assert compute_error(script.Agent(make_env(), script.Args()).act(0)).max() > 0.3
    action = train_bandit(script, make_env, total_timesteps=4000).act(0)
    assert action in space
    assert compute_error(action).max() < 0.3


@pytest.mark.parametrize(
    "space",
    [
        Box(0, 255, (4, 3, 2), np.uint8),
        Box(0, 255, (70, 70, 3), np.uint8),
        Box(0, 1, ()),
        Box(0, 1, (3,), bool),
        Discrete(4, start=7),
        Tuple([Discrete(3), MultiBinary(2)]),
        Dict(goal=Box(-1, 1, (2,)), robot=Dict(gear=MultiDiscrete([2, 3]), view=Box(0, 1, (2, 2)))),
    ],
    ids=["image", "large image", "scalar", "bool", "Discrete", "Tuple", "nested Dict"],
)
def test_act_takes_the_raw_observation(script, space):
    def make_env():
        return Bandit(Box(-1, 1, (2, 2)), lambda obs, action: action.sum(), deepcopy(space))

    train_small(script, make_env, run_dir="run")
    agent, obs = script.load("run", make_env()), space.sample()
    assert agent.act(obs) in make_env().action_space
    assert np.array_equal(agent.act(obs, deterministic=True), agent.act(obs, deterministic=True))
    assert not np.array_equal(agent.act(obs, deterministic=False), agent.act(obs, deterministic=False))


@pytest.mark.parametrize(
    "space", [Discrete(3, start=10**8 + 1), MultiDiscrete([2, 3], np.uint32), Box(-0.1, 0.1, (), np.float64)], ids=str
)
def test_actions_stay_in_a_space_that_float32_cannot_represent(script, space):
    assert train_small(script, lambda: Bandit(space)).act(0) in space


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "Blackjack-v1", "Acrobot-v1", "Hopper-v4"])
def test_registered_environments(script, env_id):
    env = gym.make(env_id)
    assert train_small(script, env_id=env_id, eval_episodes=1).act(env.reset(seed=0)[0]) in env.action_space


@pytest.mark.parametrize("obs", [np.zeros(1), np.full(4, np.nan)])
def test_act_rejects_an_invalid_observation(obs):
    with pytest.raises(ppo_clip.RunError, match="not 4 finite values"):
        train_small(ppo_clip).act(obs)


# ---- Ordinary environments ----


@pytest.mark.filterwarnings("ignore:.*reward returned")
def test_reward_of_shape_1(script):
    def make_env():
        return gym.wrappers.TransformReward(Counter(3), lambda reward: np.array([2 * reward]))

    train_small(script, make_env, eval_episodes=1, run_dir="run")
    assert set(read_values("charts/episodic_return") + read_values("eval/episodic_return")) == {6}


def test_one_environment_opens_one_simulator(script):
    envs = []
    train_small(script, record_envs(envs, terminate_at=3), num_envs=1, eval_episodes=1)
    assert len(envs) == 1


def test_each_environment_gets_its_own_copy_of_env_kwargs(script, monkeypatch):
    def make_mutating_env(position):
        positions.append(position[0])
        position[0] += 1
        return Counter(3)

    positions, env_kwargs = [], {"position": [0]}
    monkeypatch.setitem(gym.registry, "Mutating-v0", gym.envs.registration.EnvSpec("Mutating-v0", make_mutating_env))
    train_small(script, env_id="Mutating-v0", env_kwargs=env_kwargs, run_dir="run")
    assert positions == [0] * 4
    assert read_checkpoint()["args"]["env_kwargs"] == env_kwargs == {"position": [0]}


# ---- Seeds ----


def test_environment_seeds_are_distinct_and_fit_int32(script):
    envs = []
    for seed in range(10):
        train_small(script, record_envs(envs, terminate_at=3), seed=seed, total_timesteps=1, run_dir=f"run{seed}")
    script.train(script.load_args("run0", total_timesteps=96), record_envs(envs, terminate_at=3))
    seeds = {seed for env in envs for seed in env.seeds}
    assert len(seeds) == 44
    assert min(seeds) >= 0 and max(seeds) < 2**31


def test_seed_determines_the_parameters(script):
    def make_env():  # like many custom environments, it uses NumPy's global generator
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: np.random.rand())

    first, repeat, other = (get_flat_parameters(train_small(script, make_env, seed=seed)) for seed in (1, 1, 2))
    assert torch.equal(first, repeat)
    assert not torch.equal(first, other)


def test_training_restores_the_callers_generators_and_thread_count(script):
    def draw_after(function):
        for set_seed in random.seed, np.random.seed, torch.manual_seed:
            set_seed(123)
        function()
        return random.random(), np.random.rand(), torch.rand(1).item()

    torch.set_num_threads(2)
    assert draw_after(lambda: train_small(script)) == draw_after(lambda: None)
    assert torch.get_num_threads() == 2


# ---- Workers ----


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_recorded_pids():
    return [int(path.stem) for path in Path().glob("*.pid")]


@parametrize_scripts(*PARALLEL)
def test_parameters_do_not_depend_on_the_worker_count(script):
    def make_env():
        Path(f"{os.getpid()}.pid").touch()
        return gym.make("Pendulum-v1", max_episode_steps=5)

    num_workers, settings = 3 if script is ppo_clip else 2, {"num_envs": 5, "total_timesteps": 240}
    shared = train_small(script, make_env, **settings, num_workers=num_workers)
    assert torch.equal(get_flat_parameters(shared), get_flat_parameters(train_small(script, make_env, **settings)))
    assert len(read_recorded_pids()) == num_workers
    assert list(filter(is_running, read_recorded_pids())) == [os.getpid()]


@pytest.mark.parametrize(
    ("fault", "message", "stderr"),
    [
        ("raise", "worker died", "ZeroDivisionError: simulator failure"),
        ("exit", "worker died", ""),
        ("reward", "reward", ""),
    ],
)
def test_worker_fault_ends_the_run_and_keeps_the_checkpoint(fault, message, stderr, capfd):
    learner_pid = os.getpid()
    with pytest.raises(ppo_clip.RunError, match=message):
        train_small(ppo_clip, lambda: Faulty(fault, learner_pid), num_workers=2, total_timesteps=5000, run_dir="run")
    assert read_checkpoint()["step"] == 1184
    assert stderr in capfd.readouterr().err


def test_worker_that_cannot_start_ends_the_run():
    learner_pid = os.getpid()
    with pytest.raises((ppo_clip.RunError, ConnectionError)):
        train_small(ppo_clip, lambda: Counter() if os.getpid() == learner_pid else os._exit(1), num_workers=2)


@pytest.mark.parametrize(
    ("number", "fault", "send_signal"),
    [
        (signal.SIGINT, "hang", os.killpg),
        (signal.SIGTERM, "hang", os.kill),
        (signal.SIGHUP, None, os.killpg),
        (signal.SIGKILL, None, os.kill),
    ],
    ids=["SIGINT in a hang", "SIGTERM in a hang", "SIGHUP", "SIGKILL"],
)
def test_signal_saves_the_run_and_ends_the_workers(start_long_run, number, fault, send_signal):
    flags = ["--env-id", "envs:PidRecorder-v0", "--num-workers", "2", "--num-envs", "2", "--num-steps", "50"]
    flags += ["--env-kwargs", '{"fault": "hang"}'] if fault else []
    is_handled = number != signal.SIGKILL
    process = start_long_run(ppo_clip, *flags, checkpoint_interval=1000 * is_handled)
    wait_until(lambda: Path("hanging").exists() if fault else read_events().Tags()["scalars"])
    pids = read_recorded_pids()
    assert len(pids) == 2
    assert [connection for pid in pids for connection in psutil.Process(pid).net_connections()] == []
    send_signal(process.pid, number)
    assert process.wait(60) == (128 + number if is_handled else -number)
    wait_until(lambda: not any(map(is_running, pids)), timeout=30)
    assert "Traceback" not in process.stderr.read()
    assert read_checkpoint()["step"] == 500 if fault else read_checkpoint()["step"] > 0
    ppo_clip.train(ppo_clip.load_args("run", total_timesteps=(total := read_checkpoint()["step"] + 2), eval_episodes=0))
    assert read_checkpoint()["step"] == total


def test_workers_need_no_main_guard_and_see_registered_environments():
    Path("program.py").write_text(
        "import gymnasium as gym, ppo_clip, envs\n"
        "class Custom(envs.Counter): pass\n"
        "gym.register('Custom-v0', Custom, max_episode_steps=3)\n"
        "ppo_clip.train(ppo_clip.Args(env_id='Custom-v0', total_timesteps=64, num_workers=2))\n"
    )
    assert run_python_checked("program.py").stdout.count("deterministic return: 3.0") == 1


def test_torchrun_trains_into_one_directory():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    flags = "--total-timesteps 192 --num-envs 4 --num-steps 8"
    result = run_python_checked(*launcher.split(), ppo_clip.__file__, *flags.split())
    (run_dir,) = Path("runs").iterdir()
    agent, expected = ppo_clip.load(run_dir, gym.make("CartPole-v1")), train_small(ppo_clip, total_timesteps=192)
    assert result.stdout.count("deterministic return") == 1
    assert torch.equal(get_flat_parameters(agent), get_flat_parameters(expected))


@pytest.mark.parametrize(
    ("total_timesteps", "core_count", "expected"), [(1e5, 4, 0), (1e6, 1, 0), (1e6, 3, 2), (1e7, 64, 7)]
)
def test_automatic_worker_count(monkeypatch, total_timesteps, core_count, expected):
    monkeypatch.setattr(ppo_clip.loky, "cpu_count", lambda: core_count)
    monkeypatch.setattr(ppo_clip.loky.backend.get_context("loky"), "Process", Mock())
    with ExitStack() as stack:
        assert (
            len(ppo_clip.start_workers(ppo_clip.Args(total_timesteps=total_timesteps, num_workers=0), stack))
            == expected
        )
