"""Edits of a copy of ppo_clip.py: ordinary changes to the network, and each diff in docs/modifying.md."""

import importlib.util
import os
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import ppo_clip
from benchmarks.recipes import RECIPES, apply_recipes
from envs import Bandit, Counter, make_tracking_bandit
from helpers import (
    get_flat_parameters,
    import_source,
    read_checkpoint,
    read_scalars,
    read_source,
    read_values,
    record_batches,
    run_python_checked,
    train_bandit,
    train_small,
)

REPLACEMENTS = {
    "ReLU": ("nn.SiLU()", "nn.ReLU()"),
    "affine LayerNorm": ("nn.LayerNorm(width, elementwise_affine=False)", "nn.LayerNorm(width)"),
    "no hidden bias": ("nn.Linear(input_size, width)", "nn.Linear(input_size, width, bias=False)"),
    "no head bias": ("nn.Linear(input_size, output_size)", "nn.Linear(input_size, output_size, bias=False)"),
    "dropout": ("nn.SiLU()]", "nn.SiLU(), nn.Dropout(0.1)]"),
    "second parameter group": (
        "(policy.parameters(), learning_rate)",
        '([{"params": policy.net.parameters()}, {"params": [policy.log_std], "lr": 0.01}], learning_rate)',
    ),
}


def edit_source(name):
    if name in RECIPES:
        return apply_recipes(name)
    old, new = REPLACEMENTS[name]
    assert read_source(ppo_clip).count(old) == 1
    return read_source(ppo_clip).replace(old, new)


@pytest.fixture
def import_edited(monkeypatch):
    return lambda name: import_source(edit_source(name), monkeypatch)


def test_every_recipe_has_a_test():
    assert [name for name in RECIPES if f'"{name}"' not in Path(__file__).read_text(encoding="utf-8")] == []


@pytest.mark.parametrize("name", ["Another network", "A state-dependent σ", "A wrapper", *REPLACEMENTS])
def test_edit_reaches_acting_learning_workers_and_export(name, import_edited):
    script = import_edited(name)
    env = script.create_env(script.Args(), make_tracking_bandit)
    agent = train_bandit(script, make_tracking_bandit, total_timesteps=2500, run_dir="run")
    assert np.mean(script.evaluate(agent, env, 50)) > -0.2  # a policy that ignores obs scores -0.5
    shared = train_bandit(script, make_tracking_bandit, total_timesteps=2500, num_workers=2)
    assert torch.equal(get_flat_parameters(shared), get_flat_parameters(agent))
    obs, _ = env.reset(seed=0)
    flat_obs = torch.tensor(obs).view(1, -1)
    exported = torch.export.export(script.load("run", env), (flat_obs,)).module()
    assert agent.act(obs) == agent.act(obs) == exported(flat_obs).item()


def test_dropout_is_active_in_gradient_steps_only(import_edited):
    script, modes = import_edited("dropout"), set()

    def record_mode(module, inputs):
        if isinstance(module, torch.nn.Dropout):
            modes.add((module.training, torch.is_grad_enabled()))

    with torch.nn.modules.module.register_module_forward_pre_hook(record_mode):
        train_small(script, eval_episodes=1)
    assert modes == {(True, True), (False, False)}


def test_second_parameter_group_is_cleared_and_annealed(import_edited):
    script, stale_gradients = import_edited("second parameter group"), []
    build_policy = script.GaussianPolicy.__init__

    def build_observed_policy(policy, *inputs):
        build_policy(policy, *inputs)
        policy.log_std.register_hook(lambda _: stale_gradients.append(policy.log_std.grad))

    script.GaussianPolicy.__init__ = build_observed_policy
    train_small(script, make_tracking_bandit, run_dir="run")
    assert stale_gradients == [None] * 48
    assert [group["lr"] for group in read_checkpoint()["optimizer"]["param_groups"]] == pytest.approx(
        [2e-3 / 3, 0.01 / 3]
    )


def test_state_dependent_std_has_one_log_prob_per_row(import_edited):
    script = import_edited("A state-dependent σ")
    pi = train_small(script, make_tracking_bandit).policy(torch.tensor([[-1.0], [1.0]]))
    assert pi.stddev[0] != pi.stddev[1]
    torch.testing.assert_close(pi.log_prob(pi.mean), -(pi.stddev[:, 0] * (2 * np.pi) ** 0.5).log())


def test_wrapper_applies_to_training(import_edited, monkeypatch):
    script = import_edited("A wrapper")
    batches = record_batches(script, monkeypatch)
    train_small(script, env_id="envs:ns/Counter-v0", norm_obs=False, eval_episodes=1)
    assert batches[0].next_obs[2].tolist() == [0, 1, 2, 3]


class BrightHalf(gym.Env):
    """Reward 1 for the index of the half of the image that has a bright pixel."""

    action_space = Discrete(2)

    def __init__(self, shape):
        self.observation_space = Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        image = np.zeros(self.observation_space.shape, np.uint8)
        row, column = self.np_random.integers(image.shape[:2])
        image[row, column], self.answer = 255, int(row >= len(image) / 2)
        return image, {}

    def step(self, action):
        return np.zeros(self.observation_space.shape, np.uint8), float(action == self.answer), True, False, {}


def test_cnn_learns_from_uint8_images(import_edited, monkeypatch):
    script, shape = import_edited("A CNN for pixels"), (6, 6, 2)
    batches = record_batches(script, monkeypatch)
    agent = train_bandit(script, lambda: BrightHalf(shape), image_shape=shape, total_timesteps=4000)
    assert np.mean(script.evaluate(agent, BrightHalf(shape), 100)) > 0.95
    assert batches[0].obs.dtype == torch.uint8


def test_atari_frames_reach_the_cnn(monkeypatch):
    """ale-py has no build for Python 3.15, so grayscale frames replace AtariPreprocessing's."""
    script = import_source(apply_recipes("A CNN for pixels", "Atari frames"), monkeypatch)
    monkeypatch.setattr(gym.wrappers, "AtariPreprocessing", lambda env, frame_skip: env)
    batches = record_batches(script, monkeypatch)
    train_small(script, lambda: BrightHalf((84, 84)), total_timesteps=32)
    frames = batches[0].obs.view(32, 84, 84, 4)
    assert frames.sum((1, 2)).tolist() == [[255] * 4] * 32


@pytest.mark.parametrize("num_workers", [1, 2])
def test_info_value_is_logged(import_edited, num_workers):
    class Success(Counter):
        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {"is_success": self.step_count == 4} if self.t == 4 else {}

    train_small(
        import_edited("Logging a value from `info`"), lambda: Success(4), run_dir="run", num_workers=num_workers
    )
    assert read_values("charts/is_success") == [0.5, 0, 0]


@pytest.mark.parametrize("num_workers", [1, 2])
def test_masked_action_is_never_sent(import_edited, num_workers):
    class Masked(Counter):
        action_space = Discrete(4)

        def draw_mask(self):  # action 3 is always masked, so one mask feature is constant
            self.mask = np.append(self.np_random.permutation(np.int8([1, 1, 0])), np.int8(0))
            return {"action_mask": self.mask}

        def reset(self, **options):
            return super().reset(**options)[0], self.draw_mask()

        def step(self, action):
            assert self.mask[action], "masked action"
            obs, _, *outcome, _ = super().step(action)
            return obs, float(action == 0), *outcome, self.draw_mask()

    script = import_edited("An action mask from `info`")
    train_bandit(script, lambda: Masked(30), num_workers=num_workers, eval_episodes=10, run_dir="run")
    assert read_values("eval/episodic_return")[0] > 17  # 20 at best; 10 for a uniform policy
    with pytest.raises(AssertionError, match="masked action"):
        train_small(ppo_clip, lambda: Masked(30))


def test_intrinsic_reward_is_added_and_its_networks_are_restored(import_edited, monkeypatch):
    script = import_edited("An intrinsic reward")
    batches = record_batches(script, monkeypatch)
    train_small(script, lambda: Counter(3), norm_reward=False, run_dir="run")
    before = read_checkpoint()
    script.train(script.load_args("run", total_timesteps=128), lambda: Counter(3))
    after = read_checkpoint()
    assert (batches[0].reward > 1).all()
    assert set(read_values("charts/episodic_return")) == {3}
    torch.testing.assert_close(after["target"], before["target"])
    assert after["predictor_optimizer"]["state"][0]["step"] == 4


@pytest.mark.parametrize(("target_kl", "step_count"), [(1e-9, 3), (1e9, 48)])
def test_early_stopping_ends_the_update(import_edited, target_kl, step_count):
    script = import_edited("Early stopping on a target KL")
    train_small(script, make_tracking_bandit, target_kl=target_kl, optimizer="adam", run_dir="run")
    assert read_checkpoint()["optimizer"]["state"][0]["step"] == step_count


def test_periodic_evaluation_does_not_change_training(import_edited):
    agent = train_small(import_edited("Periodic evaluation"), eval_interval=50, total_timesteps=160, run_dir="run")
    assert list(read_scalars("eval/periodic_return")) == [64, 128, 160]
    assert torch.equal(get_flat_parameters(agent), get_flat_parameters(train_small(ppo_clip, total_timesteps=160)))


@pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="needs wandb")
def test_wandb_receives_the_scalars_offline():
    Path("edited.py").write_text(apply_recipes("Weights & Biases"), encoding="utf-8")
    environ = os.environ | {"WANDB_ERROR_REPORTING": "false", "HOME": os.getcwd()}
    run_python_checked("edited.py", "--total-timesteps", 4096, "--run-dir", "run", env=environ)
    (log,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert b"charts/episodic_return" in log.read_bytes()


def test_unnormalized_advantages_reach_the_objective(import_edited):
    script = import_edited("Unnormalized advantages")
    train_small(script, lambda: Bandit(Discrete(2)), learning_rate=0, norm_reward=False, run_dir="run")
    assert read_values("losses/policy_loss")[0] == -1


def test_clipped_value_loss_stops_near_the_old_value(import_edited):
    script, critic = (
        import_edited("A clipped value loss"),
        torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Flatten(0)),
    )
    obs, args = torch.zeros(4, 1), script.Args(critic_epochs=20)
    old_value = critic(obs)[0].item()
    script.update_critic(critic, torch.optim.SGD(critic.parameters(), 0.002), obs, torch.full([4], 10.0), args)
    assert critic(obs)[0].item() - old_value == pytest.approx(0.21, abs=0.02)


@pytest.mark.parametrize(
    ("recipes", "removed_name"),
    [
        (["Removing the workers"], "run_worker"),
        (["Removing the checkpoints"], "read_checkpoint"),
        (["Removing the workers", "Removing the checkpoints"], "load"),
    ],
)
def test_removal_leaves_training_unchanged(recipes, removed_name, monkeypatch, run_cli):
    source = apply_recipes(*recipes)
    script = import_source(source, monkeypatch)
    assert not re.search(rf"\b{removed_name}\(", source)
    assert torch.equal(get_flat_parameters(train_small(script)), get_flat_parameters(train_small(ppo_clip)))
    run_cli(script, "--total-timesteps", "64", "--run-dir", "run")
    assert Path("run/checkpoint.pt").exists() == ("Removing the checkpoints" not in recipes)
