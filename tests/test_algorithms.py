"""The formulas, checked by value."""

import itertools
import math
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import nn
from torch.distributions import Independent, Normal, kl_divergence
from torch.testing import assert_close

import ppo_clip
import ppo_kl
import reinforce
import reinforce_baseline
import trpo
import vpg_actor_critic
from envs import Bandit, Counter
from helpers import (
    BOOTSTRAPPING,
    EPISODIC,
    PARALLEL,
    SCRIPTS,
    get_flat_parameters,
    parametrize_scripts,
    read_checkpoint,
    read_values,
    record_batches,
    train_bandit,
    train_small,
)

parametrize_spaces = pytest.mark.parametrize("space", [Box(-1, 1, (2,)), MultiDiscrete([2, 3])], ids=["Box", "Multi"])


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def build_random_policy(script, space, hidden_sizes=(3,)):
    """A float64 policy on three inputs, with random instead of initial parameters."""
    env, args = Bandit(space, observation_space=Discrete(3)), script.Args(hidden_sizes=hidden_sizes)
    policy = script.Agent(env, args).policy.double()
    for parameter in policy.parameters():
        nn.init.normal_(parameter, std=0.5)
    return policy


def build_batch(script, **columns):
    return script.Batch(**dict.fromkeys(script.Batch._fields) | columns)


def sample_batch(script, policy, size=64):
    obs = torch.randn(size, 3).double()
    return build_batch(script, obs=obs, action=policy(obs).sample()), torch.randn(size).double()


def enumerate_episodes(script, policy):
    """Yield each (probability, episode) of a stochastic MDP with three states, two actions and three steps."""
    reward = torch.tensor([[1.0, 3.0], [6.0, 2.0], [4.0, 5.0]]).double()
    for actions, slips in itertools.product(*[itertools.product((0, 1), repeat=n) for n in (3, 2)]):
        states = [0]
        for action, slip in zip(actions, slips, strict=False):
            states.append((states[-1] + action + slip) % 3)
        obs, action = torch.eye(3).double()[states], torch.tensor(actions)[:, None]
        probability = math.prod(0.3 if slip else 0.7 for slip in slips) * policy(obs).log_prob(action).sum().exp()
        columns = {"reward": reward[states, actions], "segment_end": torch.tensor([False, False, True])}
        yield probability, build_batch(script, obs=obs, action=action, **columns)


def compute_step_moments(script, policy, reward_to_go, baseline=lambda batch: 0):
    """Return the exact mean and total variance of the script's SGD step with learning rate 1."""
    probabilities, steps = [], []
    for probability, batch in enumerate_episodes(script, policy):
        updated, weights = deepcopy(policy), script.compute_returns(batch, 1.0, reward_to_go) - baseline(batch)
        script.update_policy(updated, torch.optim.SGD(updated.parameters(), 1.0), batch, weights, script.Args())
        probabilities.append(probability.detach())
        steps.append(get_flat_parameters(updated) - get_flat_parameters(policy))
    probabilities, steps = torch.stack(probabilities), torch.stack(steps)
    return probabilities @ steps, probabilities @ (steps - probabilities @ steps).square().sum(1)


def compute_true_gradient(script, policy):
    expected_return = sum(probability * batch.reward.sum() for probability, batch in enumerate_episodes(script, policy))
    return trpo.compute_flat_gradient(expected_return, policy)


# ---- REINFORCE ----


@parametrize_scripts(*EPISODIC)
@pytest.mark.parametrize("reward_to_go", [True, False])
def test_expected_update_is_the_gradient_of_j(script, reward_to_go):
    policy = build_random_policy(script, Discrete(2))
    assert_close(compute_step_moments(script, policy, reward_to_go)[0], compute_true_gradient(script, policy))


@pytest.mark.parametrize("reward_to_go", [True, False])
def test_fitted_baseline_keeps_the_mean_and_lowers_the_variance(reward_to_go):
    script = reinforce_baseline
    policy, critic = build_random_policy(script, Discrete(2)), nn.Sequential(nn.Linear(3, 1), nn.Flatten(0)).double()
    episodes = [batch for _, batch in enumerate_episodes(script, policy)]
    obs = torch.cat([batch.obs for batch in episodes])
    returns = torch.cat([script.compute_returns(batch, 1.0, reward_to_go) for batch in episodes])
    script.update_critic(
        critic, torch.optim.Adam(critic.parameters(), 0.1), obs, returns, script.Args(critic_epochs=20)
    )
    mean, variance = compute_step_moments(script, policy, reward_to_go, lambda batch: critic(batch.obs).detach())
    assert_close(mean, compute_true_gradient(script, policy))
    assert variance < compute_step_moments(script, policy, reward_to_go)[1] / 2


def test_reinforce_weights():
    reward, segment_end = torch.tensor([1.0, 0, 2, 4, 2]), torch.tensor([False, False, True, False, True])
    batch = build_batch(reinforce, reward=reward, segment_end=segment_end)
    assert reinforce.compute_returns(batch, 0.5, True).tolist() == [1.5, 1, 2, 5, 2]
    assert reinforce.compute_returns(batch, 0.5, False).tolist() == [1.5, 1.5, 1.5, 5, 5]


@parametrize_scripts(*EPISODIC)
def test_only_a_baseline_from_earlier_batches_is_subtracted(script):
    """The policy stays uniform, so the loss is log 2 times the sum of the weights."""
    settings = {"num_envs": 1, "gamma": 0.5, "norm_reward": False, "learning_rate": 0, "run_dir": "run"}
    train_small(script, lambda: Counter(terminate_at=3), **settings)
    weight_sums = np.array(read_values("losses/policy_loss")) / math.log(2)
    assert weight_sums[0] == pytest.approx(1.75 + 1.5 + 1)
    assert (weight_sums[-1] == weight_sums[0]) == (script is reinforce)


# ---- Actor-critic ----


def test_literal_algorithm_3_matches_a_direct_computation(monkeypatch):
    """Linear V(s) = w·s + b and softmax π, through three steps of the whole script, the last one terminal."""
    script, alpha, beta, gamma = vpg_actor_critic, 0.1, 0.3, 0.9
    batches = record_batches(script, monkeypatch)
    literal = dict(num_envs=1, num_steps=1, critic_epochs=1, gae_lambda=0, optimizer="sgd", anneal_lr=False)
    linear = {"hidden_sizes": (), "norm_obs": False, "norm_reward": False, "total_timesteps": 3}
    rates = {"critic_learning_rate": alpha, "learning_rate": beta, "gamma": gamma}
    agent = train_small(script, lambda: Counter(terminate_at=3), **literal, **linear, **rates)
    omega, theta = np.zeros(2), np.zeros((2, 2))
    for s, batch in enumerate(batches):
        x, next_x = np.array([s, 1]), np.array([s + 1, 1]) * (s < 2)
        omega += alpha * (1 + gamma * omega @ next_x - omega @ x) * x
        advantage = 1 + gamma * omega @ next_x - omega @ x
        pi = np.exp(theta @ x) / np.exp(theta @ x).sum()
        theta += beta * advantage * np.outer(np.eye(2)[int(batch.action)] - pi, x)
    assert len(batches) == 3
    assert get_flat_parameters(agent).numpy() == pytest.approx(theta.T.ravel(), abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_gae_and_returns_equal_the_direct_sums(seed):
    rng, size = np.random.default_rng(seed), 60
    gamma, gae_lambda = rng.uniform(0.5, 1), [0, 1, *rng.uniform(size=3)][seed]
    reward, value, next_value = rng.normal(size=(3, size))
    terminated, truncated = rng.random((2, size)) < 0.1
    segment_end = terminated | truncated | (np.arange(size) % 20 == 19)
    td_errors = reward + gamma * next_value * ~terminated - value

    def sum_directly(terms, discount):
        ends = [t + segment_end[t:].argmax() for t in range(size)]
        return [sum(discount ** (k - t) * terms[k] for k in range(t, end + 1)) for t, end in enumerate(ends)]

    columns = dict(obs=value, next_obs=next_value, reward=reward, terminated=terminated, segment_end=segment_end)
    batch = build_batch(ppo_clip, **{name: torch.tensor(column) for name, column in columns.items()})
    advantages, targets = ppo_clip.compute_gae(nn.Identity(), batch, gamma, gae_lambda)
    assert advantages.tolist() == pytest.approx(sum_directly(td_errors, gamma * gae_lambda))
    assert targets.tolist() == pytest.approx(sum_directly(td_errors, gamma * gae_lambda) + value)
    assert reinforce.compute_returns(batch, gamma, True).tolist() == pytest.approx(sum_directly(reward, gamma))


@parametrize_scripts(reinforce_baseline, *BOOTSTRAPPING)
def test_explained_variance_rises_from_0_to_1(script):
    def make_env():
        return Bandit(Discrete(2), lambda obs, action: float(obs), Discrete(2))

    train_bandit(script, make_env, total_timesteps=2500, run_dir="run")
    explained_variances = read_values("losses/explained_variance")
    assert (explained_variances[0], explained_variances[-1]) == pytest.approx((0, 1), abs=0.01)


def test_minibatches_are_reshuffled_every_epoch():
    minibatches = list(ppo_clip.iterate_minibatches(65, epochs=2, num_minibatches=4))
    first, second = torch.cat(minibatches[:4]).tolist(), torch.cat(minibatches[4:]).tolist()
    assert sorted(first) == sorted(second) == list(range(65))
    assert first != second


# ---- TRPO ----


@pytest.mark.parametrize("iterations", [8, 50])
def test_conjugate_gradient_equals_a_direct_solve(iterations):
    root, b = torch.randn(8, 8).double(), torch.randn(8).double()
    matrix = root @ root.T + torch.eye(8)
    x = trpo.solve_conjugate_gradient(lambda v: matrix @ v, b, iterations)
    assert_close(x, torch.linalg.solve(matrix, b), atol=1e-5, rtol=0)


@parametrize_spaces
def test_fisher_product_equals_the_explicit_hessian_of_the_kl(space):
    policy, obs = build_random_policy(trpo, space), torch.randn(10, 3).double()
    old_pi, parameters = deepcopy(policy).requires_grad_(False)(obs), dict(policy.named_parameters())

    def compute_kl(theta):
        chunks = theta.split([x.numel() for x in parameters.values()])
        named = {name: chunk.view_as(x) for (name, x), chunk in zip(parameters.items(), chunks, strict=True)}
        return kl_divergence(old_pi, torch.func.functional_call(policy, named, obs)).mean()

    hessian = torch.autograd.functional.hessian(compute_kl, get_flat_parameters(policy))
    multiply = trpo.build_fisher_product(policy, obs)
    assert_close(torch.stack([multiply(v) for v in torch.eye(len(hessian)).double()]), hessian)
    if isinstance(space, Box):
        assert hessian[0, 0] == pytest.approx(2)  # the Fisher information of log σ


@pytest.mark.parametrize("damping", [0, 0.2, 5])
def test_natural_step_has_a_quadratic_kl_of_delta(damping):
    fisher, gradient = torch.diag(torch.tensor([0.1, 1, 3])).double(), torch.randn(3).double()
    step = trpo.compute_natural_step(gradient, lambda v: fisher @ v, 0.01, trpo.Args(damping=damping))
    direction = gradient / (fisher.diag() + damping)
    assert (step @ fisher @ step / 2).item() == pytest.approx(0.01)
    assert_close(step / step.norm(), direction / direction.norm())


@parametrize_spaces
@pytest.mark.parametrize("delta", [0.001, 0.02, 1.0])
def test_accepted_trpo_step_improves_within_delta(space, delta):
    for _ in range(5):
        policy = build_random_policy(trpo, space)
        (batch, advantages), old_policy = sample_batch(trpo, policy), deepcopy(policy)
        trpo.update_policy(policy, batch, advantages, delta, trpo.Args(fisher_stride=1, bound_coef=0))
        old_pi, pi = old_policy(batch.obs), policy(batch.obs)
        assert 0 < kl_divergence(old_pi, pi).mean() <= delta
        assert (pi.log_prob(batch.action) - old_pi.log_prob(batch.action)).exp() @ advantages > advantages.sum()


def test_natural_step_is_invariant_to_a_rescaling_of_the_parameters():
    policy = build_random_policy(trpo, Box(-1, 1, (2,)), hidden_sizes=())
    old_policy, rescaled, scale = deepcopy(policy), deepcopy(policy), torch.tensor([10, 1, 0.2]).double()
    rescaled.net[0].weight.data /= scale  # the same policy, once its inputs are multiplied by scale
    batch, advantages = sample_batch(trpo, policy)
    args = trpo.Args(damping=0, line_search=False, cg_iterations=50, fisher_stride=1)
    trpo.update_policy(policy, batch, advantages, 1e-4, args)
    trpo.update_policy(rescaled, batch._replace(obs=batch.obs * scale), advantages, 1e-4, args)
    assert kl_divergence(old_policy(batch.obs), policy(batch.obs)).mean().item() == pytest.approx(1e-4, rel=0.02)
    assert kl_divergence(policy(batch.obs), rescaled(batch.obs * scale)).mean() < 1e-10


@pytest.mark.parametrize("factor", [-1, 1e4, math.nan], ids=["descent", "too long", "nan"])
def test_failed_line_search_keeps_the_parameters(factor, monkeypatch):
    policy, compute_natural_step = build_random_policy(trpo, Discrete(3)), trpo.compute_natural_step
    monkeypatch.setattr(trpo, "compute_natural_step", lambda *inputs: factor * compute_natural_step(*inputs))
    old_parameters = get_flat_parameters(policy)
    trpo.update_policy(policy, *sample_batch(trpo, policy), 1e-3, trpo.Args())
    assert torch.equal(get_flat_parameters(policy), old_parameters)


@pytest.mark.parametrize("line_search", [True, False])
def test_zero_advantages_give_no_step(line_search):
    policy = build_random_policy(trpo, Box(-np.inf, np.inf, (2,)))
    (batch, advantages), old_parameters = sample_batch(trpo, policy), get_flat_parameters(policy)
    trpo.update_policy(policy, batch, 0 * advantages, 0.01, trpo.Args(line_search=line_search))
    assert torch.equal(get_flat_parameters(policy), old_parameters)


@pytest.mark.parametrize(
    ("space", "settings", "expected"),
    [
        (Discrete(9), {}, [0.015, 0.015 * 4 / 9, 0.015 / 9]),
        (Box(-1, 1, (1, 3)), {"anneal_lr": False}, [0.045] * 3),
        (Box(-1, 1, (17,)), {"anneal_lr": False}, [0.15] * 3),
        (Box(-1, 1, (17,)), {"anneal_lr": False, "target_kl": 0.01}, [0.01] * 3),
    ],
)
def test_trust_region_schedule(monkeypatch, space, settings, expected):
    assert record_deltas(monkeypatch, space, [1, 1, 1], **settings) == pytest.approx(expected)


@pytest.mark.parametrize(("anneal_lr", "expected"), [(True, 4 / 9 * 4e-4 / 0.09001), (False, 1)])
def test_trust_region_shrinks_for_a_batch_with_small_advantages(monkeypatch, anneal_lr, expected):
    deltas = record_deltas(monkeypatch, Discrete(2), [1, 0.01, 1], target_kl=1, anneal_lr=anneal_lr)
    assert deltas[:2] == pytest.approx([1, expected])


def record_deltas(monkeypatch, space, advantage_stds, **settings):
    deltas, update_policy, signs = [], trpo.update_policy, torch.tensor([1.0, -1.0] * 16)
    monkeypatch.setattr(trpo, "compute_gae", lambda *_: (advantage_stds.pop(0) * signs, signs))
    monkeypatch.setattr(trpo, "update_policy", lambda *inputs: deltas.append(inputs[3]) or update_policy(*inputs))
    train_small(trpo, lambda: Bandit(space), **settings)
    return deltas


# ---- PPO ----


def test_clipped_objective_equals_the_g_form_and_is_flat_where_clipped():
    ratio, advantage = (2 * torch.rand(500)).requires_grad_(), torch.randn(500)
    objective = ppo_clip.compute_clipped_objective(ratio, advantage, 0.2)
    g = torch.where(advantage >= 0, 1.2 * advantage, 0.8 * advantage)
    assert_close(objective, torch.min(ratio * advantage, g).mean())
    is_clipped = torch.where(advantage >= 0, ratio > 1.2, ratio < 0.8)
    assert_close(torch.autograd.grad(objective, ratio)[0] * 500, torch.where(is_clipped, 0, advantage))
    assert_close(ppo_clip.compute_clipped_objective(ratio, advantage, math.inf), (ratio * advantage).mean())


@parametrize_scripts(ppo_clip, ppo_kl)
def test_gradient_norm_is_clipped(script):
    policy = build_random_policy(script, Discrete(3))
    old_parameters, optimizer = get_flat_parameters(policy), torch.optim.SGD(policy.parameters(), 1.0)
    args, beta = script.Args(update_epochs=1, num_minibatches=1, max_grad_norm=1e-3), [1.0] * (script is ppo_kl)
    script.update_policy(policy, optimizer, *sample_batch(script, policy), *beta, args)
    assert (get_flat_parameters(policy) - old_parameters).norm().item() == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize(("kl", "beta"), [(0.0066, 2), (0.0067, 4), (0.0149, 4), (0.0151, 8)])
def test_beta_rule(kl, beta):
    assert ppo_kl.adapt_beta(4, kl, target_kl=0.01) == beta


def test_beta_recovers_from_many_tiny_kls():
    beta = 1
    for kl in [0] * 5000 + [1] * 10:
        beta = ppo_kl.adapt_beta(beta, kl, target_kl=0.01)
    assert beta >= 1


@pytest.mark.parametrize(("adaptive_beta", "betas"), [(True, [3, 1.5, 0.75]), (False, [3, 3, 3])])
def test_beta_in_a_run_with_a_constant_policy(adaptive_beta, betas):
    train_small(ppo_kl, beta=3, adaptive_beta=adaptive_beta, learning_rate=0, run_dir="run")
    assert read_values("losses/beta") == betas


def test_penalty_is_the_exact_kl_from_old_to_new():
    policy = ppo_kl.Agent(gym.make("Pendulum-v1"), ppo_kl.Args(init_std=1)).policy.double()
    optimizer = torch.optim.SGD(policy.parameters(), 0)
    optimizer.register_step_post_hook(lambda *_: policy.log_std.data.fill_(math.log(2)))
    batch, advantages = sample_batch(ppo_kl, policy)
    metrics = ppo_kl.update_policy(policy, optimizer, batch, 0 * advantages, 3.0, ppo_kl.Args())
    assert metrics["kl"].item() == pytest.approx(0.318, abs=1e-3)  # the other direction is 0.807
    assert metrics["policy_loss"].item() == pytest.approx(3 * 0.318, abs=1e-3)


@pytest.mark.parametrize(
    ("space", "target_kl", "expected"),
    [
        (Discrete(9), None, 0.015),
        (Box(-1, 1, ()), None, 0.015),
        (Box(-1, 1, (1, 3)), None, 0.045),
        (Box(-1, 1, (17,)), None, 0.15),
        (Box(-1, 1, (17,)), 0.01, 0.01),
    ],
)
def test_only_the_default_kl_target_grows_with_the_action_size(monkeypatch, space, target_kl, expected):
    targets = []
    monkeypatch.setattr(ppo_kl, "adapt_beta", lambda beta, kl, target: targets.append(target) or beta)
    train_small(ppo_kl, lambda: Bandit(space), target_kl=target_kl)
    assert targets[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [0.015, 0.015 / 4]), ({"anneal_lr": False}, [0.015, 0.015]), ({"target_kl": 0.04}, [0.04, 0.04])],
)
def test_only_the_default_kl_target_is_annealed(monkeypatch, settings, expected):
    targets = []
    monkeypatch.setattr(ppo_kl, "adapt_beta", lambda beta, kl, target: targets.append(target) or beta)
    train_small(ppo_kl, num_envs=2, num_steps=8, total_timesteps=32, **settings)
    assert targets == pytest.approx(expected)


def test_kl_of_saturated_logits_is_finite():
    old_policy = build_random_policy(ppo_kl, MultiDiscrete([2, 3]), hidden_sizes=()).float()
    policy, obs = deepcopy(old_policy), torch.randn(20, 3)
    policy.net[0].weight.data *= -1e4
    kl = kl_divergence(old_policy(obs), policy(obs)).mean()
    assert 1 < kl < math.inf
    assert trpo.compute_flat_gradient(kl, policy).isfinite().all()


# ---- Regularization and learning rates ----


@pytest.mark.parametrize(
    ("script", "space", "obs_size", "settings", "expected"),
    [
        *[(script, Box(-1, 1, (2,)), 3, {}, 2e-3) for script in (ppo_clip, ppo_kl)],
        *[(script, Box(-1, 1, (2,)), 400, {}, 1.2e-3) for script in (ppo_clip, ppo_kl)],
        *[(script, Discrete(2), 400, {"learning_rate": 0.01}, 0.01) for script in (ppo_clip, ppo_kl, *EPISODIC)],
        (reinforce, Box(-1, 1, (2,)), 3, {}, 3e-3),
        (reinforce, Discrete(2), 3, {}, 7e-4),
        (reinforce_baseline, Box(-1, 1, (2,)), 3, {}, 5e-3),
        (reinforce_baseline, Discrete(2), 3, {}, 2e-3),
    ],
)
def test_only_the_default_learning_rate_depends_on_the_spaces(script, space, obs_size, settings, expected):
    train_small(script, lambda: Bandit(space, observation_space=Discrete(obs_size)), **settings, run_dir="run")
    assert read_values("charts/learning_rate")[0] == pytest.approx(expected)


@parametrize_scripts(ppo_clip, ppo_kl)
@pytest.mark.parametrize(
    ("space", "gae_lambda", "expected"),
    [
        (Discrete(20), None, 0.93),
        (Box(-1, 1, (6,)), None, 0.93),
        (Box(-1, 1, (2, 4)), None, 0.865),
        (Box(-1, 1, (40,)), None, 0.8),
        (Box(-1, 1, (40,)), 0.95, 0.95),
        (Box(-1, 1, (40,)), 0, 0),
    ],
)
def test_only_the_default_lambda_falls_with_the_action_size(script, monkeypatch, space, gae_lambda, expected):
    compute_gae, lambdas = script.compute_gae, []
    monkeypatch.setattr(script, "compute_gae", lambda *inputs: lambdas.append(inputs[-1]) or compute_gae(*inputs))
    train_small(script, lambda: Bandit(space), gae_lambda=gae_lambda)
    assert lambdas[0] == pytest.approx(expected)


@parametrize_scripts(ppo_clip, ppo_kl)
def test_soap_does_not_precondition_a_large_dimension(script):
    """Its covariance would take quadratic memory, and cubic time to decompose."""
    train_small(script, lambda: Bandit(Discrete(2), observation_space=Discrete(1000)), optimizer="soap", run_dir="run")
    for name in "optimizer", "critic_optimizer":
        assert [len(basis) for basis in read_checkpoint()[name]["state"][0]["Q"]] == [64, 0]


@parametrize_scripts(vpg_actor_critic, ppo_clip, ppo_kl)
def test_entropy_bonus_widens_the_policy(script):
    agent = train_small(script, env_id="Pendulum-v1", ent_coef=100)
    assert agent.policy.log_std > math.log(script.Args.init_std)


@pytest.mark.parametrize(
    ("low", "high", "mean", "std", "expected"),
    [
        (100, 200, 0.99, 0.5, 0),
        (100, 200, -1.5, 0.5, 0.25),
        (-np.inf, np.inf, 30, 0.5, 0),
        (3, np.inf, -2, 0.5, 4),
        (3, np.inf, 30, 0.5, 0),
        (7, 7, 0.5, 0.5, 0.25),
        (-1, 1, 0, 0.05, 0.1),
    ],
)
def test_bound_penalty(low, high, mean, std, expected):
    policy = ppo_clip.GaussianPolicy(1, Box(low, high, (1,)), ppo_clip.Args())
    pi = Independent(Normal(torch.full([2, 1], float(mean)), std), 1)
    assert policy.compute_bound_penalty(pi, min_std=0.15).item() == pytest.approx(expected)


@parametrize_scripts(*SCRIPTS)
@pytest.mark.parametrize("bound_coef", [0, 1])
def test_bound_penalty_recovers_a_saturated_policy(script, bound_coef):
    """With the mean at 3 and σ = 0.05, every action is clipped to 1, so only the penalty has a gradient."""

    def make_env():
        return Bandit(Box(-1, 1, (1,)), lambda obs, action: 0.0)

    train_small(script, make_env, init_std=0.05, run_dir="run")
    checkpoint = read_checkpoint()
    checkpoint["agent"]["policy.net.6.bias"].fill_(3)
    torch.save(checkpoint, "run/checkpoint.pt")
    old_pi = script.load("run", make_env()).policy(torch.zeros(1, 1))
    args = script.load_args("run", run_dir="warm", total_timesteps=192, bound_coef=bound_coef)
    pi = script.train(args, make_env).policy(torch.zeros(1, 1))
    assert (pi.mean < old_pi.mean) == bool(bound_coef)
    assert (pi.stddev > old_pi.stddev) == bool(bound_coef and script in PARALLEL)
