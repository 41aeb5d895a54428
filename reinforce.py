# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.6", "gymnasium[mujoco]>=1.1", "mujoco>=3.2,<4.3", "numpy>=1.26", "tyro>=1.0",
#     "tensorboard>=2.21", "tqdm>=4.66", "cloudpickle>=3.0", "threadpoolctl>=3.5",
# ]
# ///
"""REINFORCE: make each action more likely in proportion to the return that followed it.

Williams (1992), "Simple statistical gradient-following algorithms for connectionist reinforcement
learning"; Algorithm 1 in Vandewiele and Delepouille (2023), https://hal.science/hal-04115352.

    python reinforce.py --env-id CartPole-v1
    python reinforce.py --evaluate runs/<folder> --capture-video

Departures from the algorithm, and the flag that undoes each:
- An action is weighted by the rewards after it, without the factor γᵗ, not by R(τ) (--no-reward-to-go).
- One step is taken on the mean over a batch of episodes (--num-envs 1), not one for each action.
- Adam with β₂ = 0.99 (--optimizer sgd), and a decaying step size (--no-anneal-lr).
- The hidden layers use LayerNorm and SiLU (--no-layer-norm).
- Observations are standardised and clipped (--no-norm-obs).
- Rewards are scaled, never shifted (--no-norm-reward).
"""

from __future__ import annotations

import gc
import itertools
import json
import math
import os
import random
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from functools import partial
from io import BytesIO
from numbers import Real
from pathlib import Path
from threading import current_thread, main_thread
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
import tyro
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, flatdim
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.nn.utils import parameters_to_vector
from torch.optim import SGD, Adam, Optimizer
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass(frozen=True)
class Args:
    """The settings. Each field is also a flag."""

    env_id: str = "CartPole-v1"  # a Gymnasium id, or module:Env-v0 for one in the working folder
    env_kwargs: dict = field(default_factory=dict)  # passed to gym.make
    total_timesteps: Count = 1_000_000  # the budget, in environment steps
    seed: Whole = 1  # of the weights, the actions and the environments
    num_envs: Count = 12  # m, the episodes in a batch
    gamma: Fraction = 0.993  # γ, the discount
    reward_to_go: bool = True  # weight an action by the rewards after it, not by its episode's R(τ)
    optimizer: Literal["adam", "sgd"] = "adam"  # sgd is the algorithm's own step
    learning_rate: Weight = 3e-3  # α, the step size
    anneal_lr: bool = True  # decay the learning rates linearly to zero
    hidden_sizes: tuple[int, ...] = (32, 32)  # the widths of the hidden layers
    layer_norm: bool = True  # LayerNorm and SiLU in the hidden layers, in place of tanh
    init_std: Scale = 0.3  # σ at the start, for continuous actions, where the bounds are ±1
    norm_obs: bool = True  # standardise observations by running statistics
    norm_reward: bool = True  # divide rewards by the running size of the discounted return
    device: str = "auto"  # the learner's: auto, cpu, cuda, cuda:N or mps
    exp_name: str = "reinforce"  # part of the default run folder's name
    run_dir: str | Path | None = None  # the run folder, in place of runs/{env}__{name}__{seed}__{time}
    resume: str | Path | None = None  # go on with the run in this folder
    evaluate: str | Path | None = None  # evaluate the run in this folder, with no training
    eval_episodes: Whole = 10  # greedy episodes at the end
    capture_video: bool = False  # save one greedy episode as video.mp4 in the run folder

    def __post_init__(self) -> None:
        check_args(self)


def discounted_sums(terms: Tensor, last: Tensor, discount: float) -> Tensor:
    """yₜ = xₜ + discount · yₜ₊₁, where the sum stops at each row marked `last`."""
    sums, total = [], 0.0
    for term, stop in zip(reversed(terms.tolist()), reversed(last.tolist()), strict=True):
        total = term if stop else term + discount * total
        sums.append(total)
    return terms.new_tensor(sums[::-1])


def monte_carlo_returns(batch: Batch, gamma: float, reward_to_go: bool) -> Tensor:
    """Gₜ = Σₖ γᵏ rₜ₊ₖ at each step, or else its whole episode's R(τ) = G₀."""
    returns = discounted_sums(batch.reward, batch.last, gamma)
    if reward_to_go:
        return returns
    first = batch.last.roll(1)
    return returns[first][first.cumsum(0) - 1]


def update(policy: Policy, optimizer: Optimizer, batch: Batch, weights: Tensor) -> Metrics:
    """Ascend ĝ = (1/m) Σ weightₜ ∇log π(aₜ|sₜ), summed over every step of the m episodes."""
    pi = policy(batch.obs)
    loss = -(weights * pi.log_prob(batch.action)).sum() / batch.last.sum()
    descend(optimizer, loss)
    return {"policy_loss": loss, "entropy": pi.entropy().mean()}


def train(args: Args, make_env: MakeEnv | None = None) -> Agent:
    with start_run(args, make_env, whole_episodes) as run:
        optimizer = make_optimizer(run.policy, args.learning_rate, args.optimizer)
        for batch in run.collect(optimizer=optimizer):
            returns = monte_carlo_returns(batch, args.gamma, args.reward_to_go)
            metrics = update(run.policy, optimizer, batch, returns)
            run.log(**metrics)
    return run.agent


# ======================================== Plumbing below this line ========================================

MakeEnv = Callable[[], gym.Env]
Metrics = dict[str, Tensor | float]
Steps = dict[str, np.ndarray]  # raw transitions by field, one environment's after another's
Collector = Callable[["Run"], Iterator[Steps]]
Choose = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # gives actions as drawn, and as sent

# The kinds of number in Args, each with the rule that check_args enforces.
Count = Annotated[int, "a whole number, at least 1", lambda x: x >= 1 and x % 1 == 0]
Whole = Annotated[int, "a whole number, at least 0", lambda x: x >= 0 and x % 1 == 0]
Fraction = Annotated[float, "between 0 and 1", lambda x: 0 <= x <= 1]
Weight = Annotated[float, "finite and at least 0", lambda x: 0 <= x < math.inf]
Scale = Annotated[float, "finite and above 0", lambda x: 0 < x < math.inf]
Limit = Annotated[float, "above 0, or inf for no limit", lambda x: x > 0]

CHECKPOINT_FORMAT = 1
CHECKPOINT_SECONDS = 10
UNSAVED_ARGS = {"device", "num_workers", "run_dir", "resume", "evaluate", "capture_video"}
MAX_OBS_SIZE = 10_000
MAX_EPISODE_STEPS = 30_000  # where an episode must end and its environment declares no time limit
ENDLESS = (
    f"an episode has not ended after {MAX_EPISODE_STEPS} steps. "
    """Set a time limit, such as --env-kwargs '{"max_episode_steps": 1000}'"""
)
GPU_PARAMETERS = 250_000  # an estimate, not measured, of where a GPU's arithmetic repays its launches


class RunError(ValueError):
    """A fault in the input, which the command line reports without a traceback."""


class Batch(NamedTuple):
    """Normalised transitions on the learner's device, one environment's after another's."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor  # what the step led to, never the observation after a reset
    terminated: Tensor  # the task ended, so no value lies beyond; a time limit is not this
    last: Tensor  # the next row does not continue this one: an end, a time limit or the batch's edge


def mlp(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    net = nn.Sequential()
    for width in args.hidden_sizes:
        linear = nn.Linear(inputs, width)
        nn.init.orthogonal_(linear.weight, math.sqrt(2))
        norm = nn.LayerNorm(width, elementwise_affine=False)
        net.extend([linear, norm, nn.SiLU()] if args.layer_norm else [linear, nn.Tanh()])
        inputs = width
    head = nn.Linear(inputs, outputs)
    nn.init.zeros_(head.weight)  # the first policy is blind, so its batch can also set the statistics
    nn.init.zeros_(head.bias)
    return net.append(head)


def numpy_layer(layer: nn.Module) -> Callable[[np.ndarray], np.ndarray]:
    """A layer of mlp in NumPy. On the few rows of one step, torch's overhead is many times the arithmetic."""
    if isinstance(layer, nn.Tanh):
        return np.tanh
    if isinstance(layer, nn.SiLU):
        return lambda x: (half := 0.5 * x) + half * np.tanh(half)
    if isinstance(layer, nn.Linear):
        weight, bias = layer.weight.numpy(force=True).T, layer.bias.numpy(force=True)
        return lambda x: x.dot(weight) + bias
    if isinstance(layer, nn.LayerNorm) and not layer.elementwise_affine:
        (width,) = layer.normalized_shape
        mean = np.full((width, 1), 1 / width, np.float32)
        return lambda x: (centred := x - x.dot(mean)) / np.sqrt((centred * centred).dot(mean) + layer.eps)
    raise NotImplementedError(f"add {layer} to numpy_layer")


def clip(x: np.ndarray, low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
    return np.minimum(np.maximum(x, low), high)  # on a few rows, this is faster than np.clip


def make_optimizer(module: nn.Module, learning_rate: float, kind: str = "adam") -> Optimizer:
    if kind == "sgd":
        return SGD(module.parameters(), learning_rate)
    return Adam(module.parameters(), learning_rate, betas=(0.9, 0.99), fused=True)


def descend(optimizer: Optimizer, loss: Tensor, max_grad_norm: float = math.inf) -> None:
    theta = optimizer.param_groups[0]["params"]
    for weights in theta:
        weights.grad = None  # zero_grad, without its overhead
    loss.backward()
    if max_grad_norm < math.inf:
        nn.utils.clip_grad_norm_(theta, max_grad_norm)
    optimizer.step()


class Gaussian(Independent):
    """A Normal for each component, with one σ for all rows, which makes log_prob cheaper than torch's."""

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__(Normal(mean, std, validate_args=False), 1, validate_args=False)
        self.std = std

    def log_prob(self, value: Tensor) -> Tensor:
        z = (value - self.mean) / self.std
        return -0.5 * (z * z).sum(-1) - (self.std * math.sqrt(2 * math.pi)).log().sum()


class GaussianPolicy(nn.Module):
    """π(a|s) for a Box. It acts in units where finite bounds lie at -1 and 1."""

    def __init__(self, obs_size: int, space: Box, args: Args) -> None:
        super().__init__()
        self.space, self.net = space, mlp(obs_size, space.low.size, args)
        self.log_std = nn.Parameter(torch.full([space.low.size], math.log(args.init_std)))
        low, high = np.clip([space.low.astype(float), space.high.astype(float)], -1e18, 1e18)
        bounded = high - low < 1e15  # the largest float is a common way to write "no bound"
        self.centre = np.where(bounded, (low + high) / 2, np.clip(0, low, high))
        self.radius = np.where(bounded, (high - low) / 2, 1)
        self.signature = ["Box", low.tolist(), high.tolist()]

    def forward(self, obs: Tensor) -> Distribution:
        return Gaussian(self.net(obs), self.log_std.exp())

    def sampler(self, rng: np.random.Generator | None) -> Choose:
        space, std = self.space, np.exp(self.log_std.numpy(force=True))
        low, high = space.low.astype(float), space.high.astype(float)

        def sample(mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            action = mean + std * rng.standard_normal(mean.shape, np.float32) if rng else mean
            wanted = self.centre + self.radius * action.reshape(-1, *space.shape).astype(float)
            wanted = wanted if space.dtype.kind == "f" else wanted.round()
            return action, clip(wanted, low, high).astype(space.dtype)

        return sample


class CategoricalPolicy(nn.Module):
    """π(a|s) for Discrete, MultiDiscrete and MultiBinary: an independent choice for each component."""

    def __init__(self, obs_size: int, space: Any, args: Args) -> None:
        super().__init__()
        binary = isinstance(space, MultiBinary)
        counts = np.full(space.shape, 2 if binary else space.n if isinstance(space, Discrete) else space.nvec)
        self.space, self.start = space, np.asarray(getattr(space, "start", 0))
        self.net = mlp(obs_size, counts.size * int(counts.max()), args)
        self.padding = nn.Buffer(-1e9 * torch.tensor(np.arange(counts.max()) >= counts.reshape(-1, 1)))
        self.signature = [type(space).__name__, counts.tolist(), self.start.tolist()]

    def forward(self, obs: Tensor) -> Distribution:
        # Clamped so that no probability rounds to zero, which would make a KL divergence infinite.
        logits = self.net(obs).view(-1, *self.padding.shape).clamp(-40, 40) + self.padding
        return Independent(Categorical(logits=logits, validate_args=False), 1, validate_args=False)

    def sampler(self, rng: np.random.Generator | None) -> Choose:
        space, padding = self.space, self.padding.cpu().numpy()

        def sample(output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            logits = output.reshape(-1, *padding.shape).clip(-40, 40) + padding
            action = (logits + rng.gumbel(size=logits.shape) if rng else logits).argmax(-1)  # Gumbel-max
            return action, (self.start + action.reshape(-1, *space.shape)).astype(space.dtype)

        return sample


Policy = GaussianPolicy | CategoricalPolicy


class Moments(nn.Module):
    """The mean and variance of all rows seen. They stay on the CPU, as MPS has no float64."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count, self.mean, self.var = (nn.Buffer(torch.zeros(s).double()) for s in ((), shape, shape))

    def add(self, rows: np.ndarray) -> None:
        self.count.add_(len(rows))
        share, shift = len(rows) / self.count, torch.as_tensor(rows.mean(0)) - self.mean
        self.mean.add_(share * shift)
        self.var.lerp_(torch.as_tensor(rows.var(0)) + (1 - share) * shift**2, share)


def layout(space: Any) -> list:
    """What decides the meaning of each number in a flattened observation."""
    parts = getattr(space, "spaces", ())
    parts = parts.items() if isinstance(parts, dict) else enumerate(parts)
    return [f"{type(space).__name__}{space.shape}", flatdim(space), *([str(k), layout(x)] for k, x in parts)]


class Agent(nn.Module):
    """All that acting needs: the policy, the observation statistics and the mapping to valid actions."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        self.obs_space, action_space = env.observation_space, env.action_space
        try:
            self.obs_size = flatdim(self.obs_space)
        except (ValueError, NotImplementedError):
            raise RunError(f"unsupported observation space {self.obs_space}: it has no fixed size") from None
        if self.obs_size > MAX_OBS_SIZE:
            raise RunError(
                f"observations have {self.obs_size} numbers, and these MLPs take at most {MAX_OBS_SIZE}: "
                """observe a state vector (Atari: --env-kwargs '{"obs_type": "ram"}') or downscale them"""
            )
        self.policy: Policy
        if isinstance(action_space, Box):
            self.policy = GaussianPolicy(self.obs_size, action_space, args)
        elif isinstance(action_space, Discrete | MultiDiscrete | MultiBinary):
            self.policy = CategoricalPolicy(self.obs_size, action_space, args)
        else:
            supported = "Box, Discrete, MultiDiscrete or MultiBinary"
            raise RunError(f"unsupported action space {action_space}: use {supported}")
        self.spaces = [layout(self.obs_space), self.policy.signature]
        self.obs_moments, self.norm_obs = Moments(self.obs_size), args.norm_obs
        self.rng = np.random.default_rng(args.seed)

    def flatten(self, obs: Any, step: int | None = None) -> np.ndarray:
        """Copy an observation into a vector: the environment may reuse its own array."""
        plain = type(self.obs_space) is Box  # the usual case, which need not pay for Gymnasium's dispatch
        flat = np.array(obs if plain else gym.spaces.flatten(self.obs_space, obs), float).ravel()
        if len(flat) != self.obs_size or not math.isfinite(sum(flat.tolist())):
            where = "" if step is None else f" at step {step}"
            raise RunError(f"the observation{where} is not {self.obs_size} finite numbers: {obs}")
        return flat

    def normalizer(self) -> Callable[[np.ndarray], np.ndarray]:
        if not self.norm_obs:
            return lambda obs: obs.astype(np.float32)
        mean, var = self.obs_moments.mean.numpy(), self.obs_moments.var.numpy()
        std = np.sqrt(var) + 1e-12 * abs(mean) + 1e-30  # a relative floor suits any scale
        return lambda obs: clip((obs - mean) / std, -10.0, 10.0).astype(np.float32)

    def behaviour(self, rng: np.random.Generator | None) -> Choose:
        """The policy on the CPU, until its next update. Without `rng` it is greedy."""
        stages, sample = [self.normalizer(), *map(numpy_layer, self.policy.net)], self.policy.sampler(rng)

        def choose(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            for stage in stages:
                x = stage(x)
            return sample(x)

        return choose

    def act(self, obs: Any, deterministic: bool = True) -> Any:
        """A valid action for one of the environment's own observations."""
        _, (action,) = self.behaviour(None if deterministic else self.rng)(self.flatten(obs)[None])
        return action


class Actor:
    """One environment, and the steps taken in it since the last batch."""

    FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "ended", "score", "length", "discounted")

    def __init__(self, env: gym.Env, agent: Agent, gamma: float, seed: int, step: int) -> None:
        self.env, self.flatten, self.gamma = env, agent.flatten, gamma
        self.rows: list[tuple] = []
        self.reset(step, seed)

    def reset(self, step: int, seed: int | None = None) -> None:
        self.obs = self.flatten(self.env.reset(seed=seed)[0], step)
        self.score, self.length, self.discounted = 0.0, 0, 0.0

    def record(self, action: np.ndarray, outcome: tuple, step: int) -> bool:
        """Store what env.step returned. Callers step all environments first, which keeps the caches warm."""
        obs, reward, terminated, truncated, _ = outcome
        next_obs, reward, ended = self.flatten(obs, step), float(reward), bool(terminated or truncated)
        if not math.isfinite(reward):
            raise RunError(f"the reward at step {step} is {reward}")
        self.score, self.length = self.score + reward, self.length + 1
        self.discounted = self.gamma * self.discounted + reward
        episode = self.score, self.length, self.discounted
        self.rows.append((self.obs, action, reward, next_obs, bool(terminated), ended, *episode))
        self.obs = next_obs
        if ended:
            self.reset(step)
        return ended


def make_actors(
    indices: Iterable[int], make_env: MakeEnv, agent: Agent, args: Args, step: int, cleanup: ExitStack
) -> dict[int, Actor]:
    seeds = np.random.SeedSequence([args.seed, step]).generate_state(args.num_envs).tolist()
    with warnings.catch_warnings(action="ignore"):  # the run's first environment has already given them
        envs = {i: cleanup.enter_context(closing(make_env())) for i in indices}
    if len({id(env.unwrapped) for env in envs.values()}) < len(envs):
        raise RunError("make_env must build a new environment each time it is called")
    return {i: Actor(env, agent, args.gamma, seeds[i], step) for i, env in envs.items()}


def take_steps(actors: dict[int, Actor]) -> Steps:
    columns = zip(*(row for actor in actors.values() for row in actor.rows), strict=True)
    steps = {name: np.array(column) for name, column in zip(Actor.FIELDS, columns, strict=True)}
    steps["last"] = steps["ended"].copy()
    steps["last"][np.cumsum([len(actor.rows) for actor in actors.values()]) - 1] = True
    for actor in actors.values():
        actor.rows.clear()
    return steps


def whole_episodes(run: Run) -> Iterator[Steps]:
    """Each batch is one whole episode from each environment."""
    actors = make_actors(range(run.args.num_envs), run.make_env, run.agent, run.args, run.step, run.cleanup)
    rng = np.random.default_rng([run.args.seed, run.step, 1])
    steps, limit = itertools.count(run.step + 1), episode_limit(run.env)
    while True:
        playing, choose = list(actors.values()), run.agent.behaviour(rng)
        while playing:
            if playing[0].length >= limit:
                raise RunError(f"REINFORCE needs whole episodes, but {ENDLESS}")
            actions, env_actions = choose(np.array([actor.obs for actor in playing]))
            outcomes = [actor.env.step(env_actions[i]) for i, actor in enumerate(playing)]
            playing = [a for i, a in enumerate(playing) if not a.record(actions[i], outcomes[i], next(steps))]
        yield take_steps(actors)


class Run:
    """What surrounds the algorithm: the environment, the agent, the step count and the checkpoint."""

    def __init__(
        self, args: Args, make_env: MakeEnv | None, collector: Collector, cleanup: ExitStack
    ) -> None:
        if make_env and (args.env_kwargs or args.env_id not in (Args.env_id, "custom")):
            raise RunError("give either make_env, or env_id and env_kwargs")
        self.args = args = replace(args, env_id="custom") if make_env else args
        self.saved = read_checkpoint(args.resume) if args.resume else {}
        self.step, self.scalars = self.saved.get("step", 0), self.saved.get("scalars", {})
        if args.resume:
            check_unchanged(args, load_args(args.resume), "total_timesteps", "num_workers")
            if args.total_timesteps < min(self.step, self.saved["args"]["total_timesteps"]):
                raise RunError(f"total_timesteps is below the {self.step} steps already taken")
        prepare_process([args.seed, self.step], cleanup)
        self.env, self.make_env = open_env(args, make_env, cleanup)
        self.agent = load(args.resume, self.env) if args.resume else Agent(self.env, args)
        if args.init_std != Args.init_std and not (args.resume or isinstance(self.env.action_space, Box)):
            raise RunError("init_std applies only to continuous actions")
        self.device = choose_device(args.device, self.agent)
        self.policy = self.agent.policy.to(self.device)
        print(f"device: {self.device}")
        self.return_moments, self.cleanup, self.updating = Moments(), cleanup, False
        self.stop: BaseException | None = None
        self.samples = collector(self)
        self.folder = Path(args.resume) if args.resume else new_folder(args)
        self.report = cleanup.enter_context(closing(Report(self.folder, self.step, args.total_timesteps)))

    def collect(self, **parts: nn.Module | Optimizer) -> Iterator[Batch]:
        """Yield on-policy batches until the budget is spent. `parts` are checkpointed with the agent."""
        self.parts = {"agent": self.agent, "return_moments": self.return_moments, **parts}
        for name, part in self.parts.items() if self.saved else ():
            part.load_state_dict(self.saved[name])
        self.save()
        try:
            while self.step < self.args.total_timesteps:
                steps = next(self.samples)
                self.updating = True  # until the update is whole, nothing is saved and signals wait
                self.anneal([part.param_groups[0] for part in parts.values() if isinstance(part, Optimizer)])
                first = self.step == 0
                if first:
                    self.agent.obs_moments.add(steps["obs"])
                self.step += len(steps["obs"])
                yield self.to_batch(steps)
                if not first:  # only now: an update must see its batch as the policy that acted saw it
                    self.agent.obs_moments.add(steps["obs"])
                self.report.add(self.step, steps)
                if time.monotonic() > self.saved_at + CHECKPOINT_SECONDS:
                    self.save()
                self.updating = False
                if self.stop:
                    raise self.stop
        finally:
            if not self.updating:
                self.save()

    def anneal(self, groups: list[dict[str, Any]]) -> None:
        self.decay = 1 - self.step / self.args.total_timesteps if self.args.anneal_lr else 1
        for group in groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * self.decay
        self.report.latest["charts/learning_rate"] = groups[0]["lr"]

    def to_batch(self, steps: Steps) -> Batch:
        self.return_moments.add(steps["discounted"])
        size = float((self.return_moments.mean**2 + self.return_moments.var).sqrt())
        reward = (steps["reward"] / (size if size and self.args.norm_reward else 1)).astype(np.float32)
        obs, next_obs = map(self.agent.normalizer(), (steps["obs"], steps["next_obs"]))
        steps = steps | {"obs": obs, "next_obs": next_obs, "reward": reward}
        return Batch(*(torch.from_numpy(steps[name]).to(self.device) for name in Batch._fields))

    @torch.no_grad()
    def log(self, **metrics: Tensor | float) -> None:
        weights = parameters_to_vector(self.policy.parameters())
        for name, value in {**metrics, "a policy weight": weights.sum()}.items():
            if not math.isfinite(value):
                raise RunError(f"{name} is {float(value)} at step {self.step}: try a lower learning rate")
        self.report.latest |= {f"losses/{name}": float(value) for name, value in metrics.items()}

    def save(self) -> None:
        settings = {name: value for name, value in asdict(self.args).items() if name not in UNSAVED_ARGS}
        state = {"format": CHECKPOINT_FORMAT, "script": Args.exp_name, "args": settings, "step": self.step}
        state |= {name: part.state_dict() for name, part in self.parts.items()}
        torch.save(state | {"spaces": self.agent.spaces, "scalars": self.scalars}, buffer := BytesIO())
        try:
            self.report.writer.flush()
            with open(partial_file := self.folder / "checkpoint.tmp", "wb") as file:
                file.write(buffer.getvalue())
                file.flush()
                os.fsync(file.fileno())
            partial_file.replace(self.folder / "checkpoint.pt")
        except OSError as error:
            raise RunError(f"cannot write a checkpoint in {self.folder}: {error}") from None
        self.saved_at = time.monotonic()

    def on_signal(self, number: int, _frame: object) -> None:
        self.stop = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        if not self.updating:
            raise self.stop


class Report:
    """The progress bar and the TensorBoard curves."""

    def __init__(self, folder: Path, step: int, total: int) -> None:
        print(f"run folder: {folder}", flush=True)
        self.writer = SummaryWriter(str(folder), purge_step=step + 1)  # drop what a killed run logged later
        self.bar = tqdm(total=total, initial=step, unit=" steps", unit_scale=True, smoothing=0, disable=None)
        self.first, self.written, self.note = step, step, ""
        self.total, self.started, self.printed = total, time.monotonic(), time.monotonic()
        self.latest: dict[str, float] = {}
        self.episodes: list[tuple[float, int]] = []

    def add(self, step: int, steps: Steps) -> None:
        self.episodes += zip(steps["score"][steps["ended"]], steps["length"][steps["ended"]], strict=True)
        if step < min(self.written + min(4000, self.total / 100), self.total):
            return  # with tiny batches, writing every time would cost more than training
        now = time.monotonic()
        self.latest["charts/SPS"] = (step - self.first) / (now - self.started)
        if self.episodes:
            score, length = np.mean(self.episodes, axis=0)
            self.latest |= {"charts/episodic_return": score, "charts/episodic_length": length}
            self.latest["charts/episodes"] = len(self.episodes)
            self.note = f"return {score:.1f}"
        for tag, value in self.latest.items():
            self.writer.add_scalar(tag, value, step)
        self.bar.set_postfix_str(self.note, refresh=False)
        self.bar.update(min(step, self.total) - self.written)
        if self.bar.disable and (now > self.printed + 10 or step >= self.total):  # not a terminal
            shown = {"ncols": 0, "unit": " steps", "postfix": self.note, "initial": self.first}
            print(tqdm.format_meter(step, max(step, self.total), now - self.started, **shown), flush=True)
            self.printed = now
        self.written, self.latest, self.episodes = step, {}, []

    def close(self) -> None:
        self.bar.close()
        self.writer.close()


@contextmanager
def start_run(args: Args, make_env: MakeEnv | None, collector: Collector) -> Iterator[Run]:
    """Set a run up; after the training, evaluate it; whatever happens, release all that it holds."""
    if args.evaluate:
        raise RunError("evaluate is a command-line flag: from Python, call load and evaluate")
    with ExitStack() as cleanup:
        run = Run(args, make_env, collector, cleanup)
        for number in (signal.SIGINT, signal.SIGTERM) if current_thread() is main_thread() else ():
            cleanup.callback(signal.signal, number, signal.signal(number, run.on_signal))
        yield run
        run.report.bar.close()
        returns = show_agent(run.agent, run.env, args, run.folder)
        if returns and run.step > run.report.first:
            run.report.writer.add_scalar("eval/episodic_return", np.mean(returns), run.step)


def prepare_process(entropy: list[int], cleanup: ExitStack) -> None:
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):  # some environments use the globals
        set_seed(int(np.random.SeedSequence(entropy, spawn_key=[1]).generate_state(1)[0]))
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(1)  # more threads slow small networks down, and fight other runs for the cores
    cleanup.enter_context(threadpool_limits(1, "blas"))  # the same for NumPy
    with suppress(ImportError):
        import mujoco

        cleanup.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
        mujoco.set_mju_user_warning(warnings.warn)  # or it writes MUJOCO_LOG.TXT to the working folder


def open_env(args: Args, make_env: MakeEnv | None, cleanup: ExitStack) -> tuple[gym.Env, MakeEnv]:
    """The environment to evaluate in, and a maker of more that also works in another process."""
    if make_env:
        env = cleanup.enter_context(closing(make_env()))
    elif args.env_id == "custom":
        raise RunError("this run was given make_env: pass its environment from Python")
    else:
        kwargs: dict[str, Any] = {"disable_env_checker": True, **args.env_kwargs}
        video: dict[str, Any] = {"render_mode": "rgb_array"} if args.capture_video else {}
        try:
            env = gym.make(args.env_id, **kwargs | video)
        except (gym.error.Error, ImportError, TypeError) as error:
            if isinstance(error, TypeError) and "unexpected keyword" not in str(error):
                raise
            raise RunError(f"cannot make {args.env_id}: {error}") from None
        cleanup.callback(env.close)
        spec = gym.spec(env.unwrapped.spec.id)  # type: ignore[union-attr]
        make_env = partial(gym.make, replace(spec, order_enforce=False), **kwargs)  # one wrapper less a step
    if args.capture_video:
        prepare_video(env)
    return env, make_env


def choose_device(name: str, agent: Agent) -> torch.device:
    if name == "auto":
        large = sum(weights.numel() for weights in agent.parameters()) >= GPU_PARAMETERS
        name = "cuda" if large and torch.cuda.is_available() else "cpu"
    present = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    present += ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()
    if name not in present:
        raise RunError(f"device {name} is not available here: choose from auto, {', '.join(present)}")
    return torch.device(name)


def new_folder(args: Args) -> Path:
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    folder = Path(args.run_dir or Path("runs", re.sub(r"[^\w.-]", "-", name)))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise RunError(f"{folder} is not empty: resume that run, or choose another run_dir")
        (folder / "checkpoint.tmp").touch(exist_ok=False)  # of two runs started at once, only one gets this
    except OSError as error:
        raise RunError(f"cannot use {folder} as the run folder: {error}") from None
    return folder


def check_args(args: Args) -> None:
    """Enforce each field's rule, and store plain Python values, which any checkpoint can hold."""
    for name, kind in get_type_hints(Args, include_extras=True).items():
        value = getattr(args, name)
        if kind in (Weight | None, Scale | None) and value is not None:
            kind, _ = get_args(kind)
        if get_origin(kind) is Annotated:
            cast, rule, holds = get_args(kind)
            if not (isinstance(value, Real) and holds(value)):
                raise RunError(f"{name} must be {rule}, not {value!r}")
            value = cast(value)
        elif get_origin(kind) is Literal and value not in get_args(kind):
            raise RunError(f"{name} must be one of {get_args(kind)}, not {value!r}")
        elif name == "hidden_sizes":
            if not all(width >= 1 and width % 1 == 0 for width in value):
                raise RunError(f"hidden_sizes must be whole numbers, at least 1, not {value}")
            value = tuple(map(int, value))
        elif name == "env_kwargs":
            try:
                torch.save(dict(**value), buffer := BytesIO())
                torch.load(BytesIO(buffer.getvalue()), weights_only=True)
            except Exception:
                raise RunError(f"env_kwargs must be a JSON object, not {value!r}: or use make_env") from None
        elif kind in (str, bool):
            value = kind(value)
        object.__setattr__(args, name, value)
    if not re.fullmatch(r"(\w[\w.]*:)?[^:]+", args.env_id):
        raise RunError(f"env_id must look like Env-v0 or module:Env-v0, not {args.env_id!r}")
    if sum(map(bool, (args.run_dir, args.resume, args.evaluate))) > 1:
        raise RunError("give only one of run_dir, resume and evaluate")
    if args.run_dir and args.exp_name != Args.exp_name:
        raise RunError("exp_name only names the default run folder: give either it or run_dir")
    if dist.is_torchelastic_launched() and not hasattr(args, "num_workers"):
        raise RunError("this script runs in one process: start it with python, not torchrun")


def check_unchanged(args: Args, saved: Args, *free: str) -> None:
    free += ("resume", "evaluate", "device", "eval_episodes", "capture_video")
    for name, value in asdict(saved).items():
        if name not in free and getattr(args, name) != value:
            raise RunError(f"{name} is {value!r} in this run and cannot change (in Python, use load_args)")


def read_checkpoint(run_dir: str | Path) -> dict[str, Any]:
    path = Path(run_dir, "checkpoint.pt")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        newer = saved["format"] > CHECKPOINT_FORMAT
    except Exception:
        raise RunError(f"{path} is {'cut short or damaged' if path.exists() else 'missing'}") from None
    if newer:
        raise RunError(f"{path} has format {saved['format']}: open it with a newer version of this script")
    if saved["script"] != Args.exp_name:
        raise RunError(f"{path} was trained by {saved['script']}.py: open it with that script")
    return saved


def load_args(run_dir: str | Path, **changes: Any) -> Args:
    """The settings that resume a run: `train(load_args(run_dir, total_timesteps=2e6))`."""
    return Args(**read_checkpoint(run_dir)["args"] | {"resume": run_dir} | changes)


def load(run_dir: str | Path, env: gym.Env, device: str = "cpu") -> Agent:
    """The trained agent of a run folder, with its statistics frozen. `env` supplies the spaces."""
    saved = read_checkpoint(run_dir)
    agent = Agent(env, load_args(run_dir))
    if agent.spaces != saved["spaces"]:
        raise RunError(f"{run_dir} was trained for other spaces: {saved['spaces']}, not {agent.spaces}")
    agent.load_state_dict(saved["agent"])
    agent.policy.to(choose_device(device, agent))
    return agent


def episode_limit(env: gym.Env) -> int:
    return env.spec and env.spec.max_episode_steps or MAX_EPISODE_STEPS


def play(agent: Agent, env: gym.Env, seed: int | None) -> Iterator[float]:
    """Yield the rewards of one greedy episode."""
    choose, (obs, _) = agent.behaviour(None), env.reset(seed=seed)
    for _step in range(episode_limit(env)):
        _, (action,) = choose(agent.flatten(obs)[None])
        obs, reward, terminated, truncated, _ = env.step(action)
        yield float(reward)
        if terminated or truncated:
            return
    warnings.warn(f"evaluation was cut short: {ENDLESS}", stacklevel=1)


def evaluate(agent: Agent, env: gym.Env, episodes: int = 10, seed: int | None = 0) -> list[float]:
    """The raw return of each of `episodes` greedy episodes."""
    return [sum(play(agent, env, None if episode else seed)) for episode in range(episodes)]


def prepare_video(env: Any) -> None:
    renderer = getattr(env.unwrapped, "mujoco_renderer", None)
    if renderer and renderer.camera_id == -1:  # MuJoCo's free camera stands still while the agent runs off
        with suppress(KeyError):
            renderer.camera_id = renderer.model.camera("track").id
    env.reset()
    try:
        import imageio.v2, imageio_ffmpeg  # noqa: E401, F401, I001

        if np.asarray(env.render()).ndim != 3:
            raise ValueError('the environment needs render_mode="rgb_array"')
    except Exception as error:
        raise RunError(
            f"cannot record video ({error}). It needs `pip install imageio imageio-ffmpeg pygame-ce`, and "
            "MuJoCo without a display needs MUJOCO_GL=egl or osmesa (apt install libegl1 or libosmesa6)"
        ) from None


def show_agent(agent: Agent, env: gym.Env, args: Args, folder: Path) -> list[float]:
    if returns := evaluate(agent, env, args.eval_episodes, args.seed):
        print(f"greedy return: {np.mean(returns):.1f} +- {np.std(returns):.1f} over {len(returns)} episodes")
    if args.capture_video:
        from imageio.v2 import get_writer

        fps = env.metadata.get("render_fps", 30)
        stride = max(1, round(fps / 30))  # rendering is slow, so keep about 30 frames a second
        with get_writer(folder / "video.mp4", fps=fps / stride, macro_block_size=2) as video:
            for _ in itertools.islice(play(agent, env, args.seed), 0, None, stride):
                video.append_data(np.asarray(env.render()))
        print(f"video: {folder / 'video.mp4'}")
    return returns


def parse_flags(defaults: Args) -> Args:
    def number(text: str) -> float:
        return int(text) if text.isdigit() else float(text)  # check_args refuses what is not whole

    rules: dict[Any, Any] = {int: ("INT", number, str), dict: ("JSON", json.loads, json.dumps)}
    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def rule(info: tyro.constructors.PrimitiveTypeInfo) -> tyro.constructors.PrimitiveConstructorSpec | None:
        if info.type not in rules:
            return None
        metavar, read, write = rules[info.type]
        return tyro.constructors.PrimitiveConstructorSpec(
            1, metavar, lambda words: read(words[0]), lambda x: isinstance(x, info.type), lambda x: [write(x)]
        )

    return tyro.cli(Args, default=defaults, description=__doc__.split("\n")[0], registry=registry)


def main(**defaults: Any) -> None:
    sys.path.insert(0, os.getcwd())  # so that module:Env-v0 finds the working folder
    try:
        args = parse_flags(Args(**defaults))
        if folder := args.resume or args.evaluate:  # the flags now apply on top of the run's own settings
            saved = load_args(folder, resume=args.resume, evaluate=args.evaluate, **defaults)
            args = parse_flags(saved)
        if not args.evaluate:
            train(args)
            return
        check_unchanged(args, saved, "env_id", "env_kwargs", "seed")
        with ExitStack() as cleanup:
            prepare_process([args.seed], cleanup)
            env, _ = open_env(args, None, cleanup)
            show_agent(load(args.evaluate, env, args.device), env, args, Path(args.evaluate))
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted: pass the run folder to --resume to go on", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    gc.freeze()  # searching the imports' objects for cycles costs most of a second
    main()
    gc.freeze()  # and again at exit, for what torch imported on first use
