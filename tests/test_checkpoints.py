"""A run can be stopped at any moment, resumed, warm-started, loaded and exported."""

import json
import os
import resource
import shutil
import signal
import zipfile
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch.testing import assert_close

import ppo_clip
import ppo_kl
import reinforce
import trpo
from envs import Bandit, Counter
from helpers import (
    ROOT,
    SCRIPTS,
    SHORT_PENDULUM,
    get_flat_parameters,
    observe_updates,
    parametrize_scripts,
    read_checkpoint,
    read_files,
    read_scalars,
    read_values,
    run_python,
    run_python_checked,
    train_small,
)

FIXTURES = ROOT / "tests" / "fixtures" / "format_1"
EXPECTED_ACTIONS = json.loads((FIXTURES / "actions.json").read_text())
CUSTOM_ENVS = {
    "dict_obs": lambda: Bandit(
        MultiDiscrete([2, 3], start=[1, -1]), observation_space=Dict(goal=Box(-1, 1, (2,)), mode=Discrete(3))
    ),
    "constant_feature": lambda: Bandit(
        Box(-1, 1, (1,)), observation_space=Box(np.float32([-1, 0.1]), np.float32([1, 0.1]))
    ),
}


def convert_tensors(state):
    if isinstance(state, dict):
        return {name: convert_tensors(part) for name, part in state.items()}
    if isinstance(state, list):
        return [convert_tensors(part) for part in state]
    return state.tolist() if torch.is_tensor(state) else state


def get_step_count(optimizer_state):
    """SOAP counts steps per parameter group, and Adam per parameter."""
    return optimizer_state["param_groups"][0].get("step") or optimizer_state["state"][0]["step"]


def copy_fixture(name):
    Path("run").mkdir()
    shutil.copy(FIXTURES / f"{name}.pt", "run/checkpoint.pt")


# ---- Resuming ----


@parametrize_scripts(*SCRIPTS)
def test_resume_restores_all_state(script, run_cli):
    train_small(script, **SHORT_PENDULUM, gamma=0.9, run_dir="run")
    before = read_checkpoint()
    script.train(script.load_args("run"))  # no steps remain, so it saves what it restored
    assert convert_tensors(read_checkpoint()) == convert_tensors(before)
    run_cli(script, "--resume", "run/checkpoint.pt", "--total-timesteps", "192")
    after = read_checkpoint()
    assert after["args"] == before["args"] | {"total_timesteps": 192}
    assert after["step"] == after["return_moments"]["count"] == 192
    assert after["agent"]["obs_moments.count"] > before["agent"]["obs_moments.count"] > 0
    for name in {"optimizer", "critic_optimizer"} & set(after):
        assert get_step_count(after[name]) == 2 * get_step_count(before[name])
    rates = read_scalars("charts/learning_rate")
    assert list(rates) == [32, 64, 96, 128, 160, 192]
    assert [rate / rates[32] for rate in rates.values()] == pytest.approx([1, 2 / 3, 1 / 3, 1 / 2, 1 / 3, 1 / 6])


def test_resume_restores_beta():
    train_small(ppo_kl, learning_rate=0, run_dir="run")
    ppo_kl.train(ppo_kl.load_args("run", total_timesteps=128))
    assert read_values("losses/beta") == [1, 1 / 2, 1 / 4, 1 / 8]


def test_steps_logged_after_the_last_checkpoint_are_not_duplicated(script, monkeypatch):
    def fail_third_update(policy, batch):
        if next(update_indices) == 2:
            raise MemoryError

    update_indices = iter(range(99))
    observe_updates(script, monkeypatch, fail_third_update)
    with pytest.raises(MemoryError):
        train_small(script, **SHORT_PENDULUM, run_dir="run")
    assert (read_checkpoint()["step"], max(read_scalars("charts/SPS"))) == (0, 64)
    script.train(script.load_args("run"))
    assert list(read_scalars("charts/SPS")) == [32, 64, 96]


def test_run_with_make_env_resumes_only_with_make_env():
    train_small(ppo_clip, Counter, run_dir="run")
    with pytest.raises(ppo_clip.RunError, match="make_env"):
        ppo_clip.train(ppo_clip.load_args("run"))
    ppo_clip.train(ppo_clip.load_args("run", total_timesteps=128), Counter)
    assert read_checkpoint()["step"] == 128


@pytest.mark.parametrize("name", EXPECTED_ACTIONS)
def test_format_1_acts_as_it_did_and_resumes(name):
    """The fixtures and their actions come from commit 0af56ae or earlier. Never regenerate them."""
    copy_fixture(name)
    expected, before, make_env = EXPECTED_ACTIONS[name], read_checkpoint(), CUSTOM_ENVS.get(name)
    script = next(script for script in SCRIPTS if script.__name__ == expected["script"])
    env = script.create_env(script.load_args("run"), make_env)
    actions = [script.load("run", env).act(obs) for obs in env.observation_space.from_jsonable(expected["obs"])]
    assert np.ravel(actions) == pytest.approx(np.ravel(expected["actions"]), abs=1e-5)
    script.train(script.load_args("run"), make_env)
    restored = convert_tensors(read_checkpoint())
    assert restored | {"args": None} == convert_tensors(before) | {"args": None}
    assert restored["args"].items() >= ({"optimizer": "adam"} | before["args"]).items()
    script.train(script.load_args("run", total_timesteps=before["step"] + 32), make_env)
    assert read_checkpoint()["step"] >= before["step"] + 32


def test_format_1_ignores_rounding_of_a_constant_feature():
    copy_fixture("constant_feature")
    agent, expected = ppo_clip.load("run", CUSTOM_ENVS["constant_feature"]()), EXPECTED_ACTIONS["constant_feature"]
    obs = torch.tensor([[value, 0.1] for value, _ in expected["obs"]], dtype=torch.float64)
    assert_close(agent(obs), torch.tensor(expected["actions"]))


# ---- Warm starts ----


@parametrize_scripts(*SCRIPTS)
def test_warm_start_applies_new_settings_and_leaves_the_source(script, run_cli):
    source_agent = train_small(script, **SHORT_PENDULUM, run_dir="source")
    source_files, rate_flag = read_files("source"), "--critic-learning-rate" if script is trpo else "--learning-rate"
    flags = f"--total-timesteps 192 {rate_flag} 1e-9 --optimizer sgd --env-kwargs " + '{"max_episode_steps":4}'
    run_cli(
        script, "--resume", "source", "--run-dir", "run", *flags.split(), *["--target-kl", "1e-15"] * (script is trpo)
    )
    assert read_files("source") == source_files
    assert next(iter(read_scalars("charts/learning_rate").items())) == (pytest.approx(120, abs=8), pytest.approx(5e-10))
    assert set(read_values("charts/episodic_length")) == {4}
    agent = script.load("run", gym.make("Pendulum-v1"))
    assert_close(get_flat_parameters(agent), get_flat_parameters(source_agent))


def test_warm_start_without_changes_equals_a_resume(script):
    train_small(script, run_dir="source")
    warm = script.train(script.load_args("source", run_dir="run", total_timesteps=300))
    resumed = script.train(script.load_args("source", total_timesteps=300))
    assert torch.equal(get_flat_parameters(warm), get_flat_parameters(resumed))


def test_warm_start_from_plain_args_with_another_environment_and_beta():
    train_small(ppo_kl, run_dir="source")
    with pytest.warns(DeprecationWarning, match="out of date"):
        train_small(ppo_kl, resume="source", run_dir="run", env_id="CartPole-v0", beta=7, total_timesteps=128)
    assert (read_scalars("losses/beta"), read_checkpoint()["args"]["env_id"]) == ({128: 7}, "CartPole-v0")


# ---- Interruptions ----


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (signal.SIGHUP, SystemExit)]
)
def test_signal_waits_for_the_update_to_end(script, monkeypatch, number, error):
    handler = signal.getsignal(number)
    observe_updates(script, monkeypatch, lambda policy, batch: signal.raise_signal(number))
    with pytest.raises(error):
        train_small(script, **SHORT_PENDULUM, run_dir="run")
    assert read_checkpoint()["step"] == 32
    assert get_flat_parameters(script.load("run", gym.make("Pendulum-v1")).policy.net[-1]).any()
    assert signal.getsignal(number) == handler


class Interrupted(Counter):
    def __init__(self, signal_step, number=signal.SIGINT):
        super().__init__(terminate_at=8)
        self.signal_step, self.number = signal_step, number

    def step(self, action):
        if self.step_count == self.signal_step:
            signal.raise_signal(self.number)
        return super().step(action)


def test_signal_interrupts_a_rollout_and_its_repeat_does_not_interrupt_the_save(script, monkeypatch):
    fsync_counts = iter(range(99))
    monkeypatch.setattr(os, "fsync", lambda file: next(fsync_counts) and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train_small(script, lambda: Interrupted(10), run_dir="run")
    assert read_checkpoint()["step"] == 32


def test_nohup_keeps_sighup_ignored(script):
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        train_small(script, lambda: Interrupted(10, signal.SIGHUP), run_dir="run")
    finally:
        signal.signal(signal.SIGHUP, handler)
    assert read_checkpoint()["step"] == 96


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_same_command_works_after_a_stop_before_any_progress(script, has_checkpoint):
    with pytest.raises(KeyboardInterrupt):
        train_small(script, lambda: Interrupted(0), run_dir="run")
    if not has_checkpoint:
        Path("run/checkpoint.pt").rename("run/checkpoint.tmp")
    train_small(script, lambda: Counter(8), run_dir="run")
    assert read_checkpoint()["step"] == 96


def test_second_process_is_refused_until_the_first_is_killed(start_long_run):
    process = start_long_run(reinforce, "--env-id", "envs:ns/Counter-v0")
    with pytest.raises(reinforce.RunError, match="file lock"):
        reinforce.train(reinforce.load_args("run"))
    process.kill()
    process.wait()
    step = read_checkpoint()["step"]
    reinforce.train(reinforce.load_args("run", total_timesteps=step + 48))
    assert max(read_scalars("charts/SPS")) == read_checkpoint()["step"] >= step + 48


def test_resume_is_refused_if_the_run_advanced_while_it_started(script):
    def make_env_after_another_resume():
        if read_checkpoint()["step"] == 96:
            script.train(script.load_args("run", total_timesteps=192), lambda: Counter(8))
        return Counter(8)

    train_small(script, lambda: Counter(8), run_dir="run")
    with pytest.raises(script.RunError, match="step 192"):
        script.train(script.load_args("run", total_timesteps=128), make_env_after_another_resume)


# ---- Files ----


def test_failed_write_keeps_the_previous_checkpoint(script, monkeypatch):
    def fail_after_first_save(file):
        if next(save_indices):
            file.truncate(100)
            raise OSError("No space left on device")

    train_small(script, **SHORT_PENDULUM, run_dir="run")
    save_indices = iter(range(99))
    monkeypatch.setattr(os, "fsync", fail_after_first_save)
    with pytest.raises(script.RunError, match="No space left"):
        script.train(script.load_args("run", total_timesteps=200))
    assert read_checkpoint()["step"] == 96


@pytest.mark.parametrize("max_bytes", [0, 30_000], ids=["at the start", "during training"])
def test_full_disk_gives_one_message(max_bytes):
    """A file size limit fails writes as a full disk does. The log reaches the larger limit first."""
    train_small(ppo_clip, hidden_sizes=(4,), run_dir="run")
    command = ppo_clip.__file__, "--resume", "run", "--total-timesteps", "1e5"
    result = run_python(*command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes)))
    assert result.returncode == 1
    assert result.stderr.startswith("error: cannot write") and result.stderr.count("\n") == 1, result.stderr
    assert ppo_clip.read_checkpoint("run")["step"] >= 96


def test_unwritable_run_directory_is_named(script):
    Path("file").touch()
    with pytest.raises(script.RunError, match="file/run"):
        train_small(script, run_dir="file/run")


def test_environment_that_changes_the_working_directory(script, tmp_path):
    def make_env():
        os.chdir(tmp_path / "assets")
        return Counter(8)

    Path("assets").mkdir()
    train_small(script, make_env, run_dir="run")
    os.chdir(tmp_path)
    script.train(script.load_args("run", total_timesteps=128), make_env)
    assert (read_checkpoint(tmp_path / "run")["step"], read_files(tmp_path / "assets")) == (128, {})


def test_flipped_bit_is_refused(script):
    agent = train_small(script, run_dir="run")
    data = bytearray(Path("run/checkpoint.pt").read_bytes())
    data[data.index(agent.policy.net[0].weight.numpy(force=True).tobytes()) + 3] ^= 64
    Path("run/checkpoint.pt").write_bytes(data)
    assert zipfile.is_zipfile("run/checkpoint.pt")
    with pytest.raises(script.RunError, match="damaged"):
        script.load("run", gym.make("CartPole-v1"))


def test_new_run_never_overwrites(script):
    train_small(script, run_dir="run")
    files = read_files("run")
    with pytest.raises(script.RunError, match="has a checkpoint"):
        train_small(script, run_dir="run")
    assert read_files("run") == files


def test_two_runs_in_one_second_get_two_portable_directories(script):
    for _ in range(2):
        train_small(script, env_id="envs:ns/Counter-v0")
    names = [path.name for path in Path("runs").iterdir()]
    assert len(names) == 2
    assert all(name.startswith(f"envs-ns-Counter-v0__{script.__name__}__1__") for name in names)
    assert not set("".join(names)) & set('<>:"/\\|?*')


def test_numpy_settings_give_a_checkpoint_that_opens(script):
    settings = {"seed": np.int64(3), "gamma": np.float32(0.5), "hidden_sizes": np.array([8]), "norm_obs": np.True_}
    env_kwargs = {"g": np.float32(5), "max_episode_steps": np.int64(8)}
    train_small(script, env_id="Pendulum-v1", env_kwargs=env_kwargs, num_envs=4.0, run_dir=Path("run"), **settings)
    args = script.load_args("run")
    assert (args.seed, args.gamma, args.hidden_sizes, args.env_kwargs) == (3, 0.5, (8,), env_kwargs)


def test_env_kwargs_that_a_checkpoint_cannot_hold_are_refused_before_training(script):
    with pytest.raises(script.RunError, match="numpy"):
        train_small(script, env_id="Pendulum-v1", env_kwargs={"g": np.array(5.0)}, run_dir="run")
    assert not Path("run/checkpoint.pt").exists()


# ---- Loading and export ----


def test_acting_leaves_the_statistics_unchanged(script):
    agent = train_small(script)
    state = deepcopy(agent.state_dict())
    script.evaluate(agent, gym.make("CartPole-v1"), episodes=1)
    assert_close(agent.state_dict(), state, rtol=0, atol=0)


def test_spaces_of_the_same_size_are_distinguished(script):
    def make_env(key="goal", start=0):
        return Bandit(Discrete(2, start=start), observation_space=Dict({key: Discrete(3)}))

    train_small(script, make_env, run_dir="run")
    for other_env in (make_env(key="position"), make_env(start=1)):
        with pytest.raises(script.RunError, match="has spaces"):
            script.load("run", other_env)


def test_exported_agent_acts_the_same_without_the_script():
    action_spaces = [Box(100, 200, (2, 2)), Box(0, 9, (2,), np.uint8), Discrete(3, start=-1), MultiBinary(2)]
    obs_space, expected = Box(50, 60, (3,), seed=0), []
    obs = torch.tensor(np.array([obs_space.sample() for _ in range(20)]))
    for index, space in enumerate(action_spaces):
        env = Bandit(space, lambda obs, action: float((obs[0] - 55) * action.sum()), obs_space)
        agent = train_small(ppo_clip, lambda env=env: deepcopy(env), total_timesteps=320)
        program = torch.export.export(agent, (obs[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
        torch.export.save(program, f"{index}.pt2")
        expected.append(torch.tensor(np.array([agent.act(row) for row in obs.numpy()])))
        assert len(expected[-1].unique(dim=0)) > 1
    torch.save((obs, expected), "expected.pt")
    code = """
import sys, torch
obs, expected = torch.load("expected.pt")
for index, actions in enumerate(expected):
    policy = torch.export.load(f"{index}.pt2").module()
    assert torch.equal(torch.cat([policy(row[None]) for row in obs]), actions)
    torch.testing.assert_close(policy(obs), actions)
assert not {"gymnasium", "ppo_clip"} & set(sys.modules)
"""
    run_python_checked("-c", code)
