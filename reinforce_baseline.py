# /// script
# requires-python = ">=3.15"
# dependencies = ["torch", "gymnasium[mujoco]", "mujoco<4.3", "tyro", "pydantic", "tensorboard", "filelock"]
# ///
"""REINFORCE with a baseline: subtract a learned b(s) from the return, for the same gradient with lower variance.

Williams (1992), https://doi.org/10.1007/BF00992696. Departures: reward-to-go without the factor γᵗ, one Adam step per
batch of episodes, annealing, LayerNorm, normalized observations, scaled (never centered) rewards, and a bound penalty.

    python reinforce_baseline.py --env-id CartPole-v1
    python reinforce_baseline.py --evaluate runs/<run> --capture-video
"""

import json
import os
import random
import re
import signal
import sys
import threading
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import imageio.v2
import mujoco
import numpy as np
import torch
import tyro
from gymnasium import spaces
from pydantic import Field, PositiveFloat, TypeAdapter, ValidationError
from torch import Tensor, nn, optim
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.utils.tensorboard import SummaryWriter
from tyro.constructors import PrimitiveConstructorSpec as Spec

OPTIMIZERS: dict = {"adam": partial(optim.Adam, betas=(0.9, 0.99), fused=True), "sgd": optim.SGD}
EnvFactory = Callable[[], gym.Env] | None
NUMBER = Spec(1, "INT", lambda s: float(s[0]), lambda _: True, lambda x: [str(x)])  # 1e6
JSON = Spec(1, "JSON", lambda s: json.loads(s[0]), lambda _: True, lambda x: [json.dumps(x)])
Int = Annotated[int, NUMBER, Field(ge=0)]
Count = Annotated[Int, Field(ge=1)]
Float = Annotated[float, Field(ge=0, allow_inf_nan=False)]
RunPath = Annotated[str, Field(min_length=1)] | Path | None


@dataclass(frozen=True)
class Args:
    env_id: str = "CartPole-v1"  # or module:Env-v0
    env_kwargs: Annotated[dict, JSON] = field(default_factory=dict)
    total_timesteps: Count = 1_000_000
    seed: Int = 1

    num_envs: Annotated[Count, Field(le=1e4)] = 8  # m, episodes per batch
    gamma: Annotated[Float, Field(le=1)] = 0.99  # γ, discount factor
    reward_to_go: bool = True  # weight each action by Gₜ instead of its episode's R(τ)
    bound_coef: Float = 1.0  # penalty on an out-of-bounds mean
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: Float | None = None  # α; the default depends on the action space
    critic_learning_rate: Float = 3e-3  # of the baseline, which always uses Adam
    critic_epochs: Count = 2
    num_minibatches: Count = 8  # critic gradient steps per epoch
    anneal_lr: bool = True  # decay linearly to zero
    hidden_sizes: tuple[Annotated[Count, Field(le=1e4)], ...] = (64, 64)
    layer_norm: bool = True  # with SiLU; otherwise tanh
    init_std: PositiveFloat = 0.4  # initial σ; the action bounds are ±1
    norm_obs: bool = True
    norm_reward: bool = True  # divide by the RMS of the discounted return

    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps
    exp_name: str = "reinforce_baseline"
    run_dir: RunPath = None  # default: in runs/
    resume: RunPath = None  # run to continue; with run_dir, a warm start
    evaluate: RunPath = None  # run to evaluate
    eval_episodes: Int = 10
    capture_video: bool = False  # save one episode as video.mp4

    def __post_init__(self) -> None:
        for name, annotation in Args.__annotations__.items():  # also converts NumPy scalars
            value = torch.utils._pytree.tree_map_only(np.generic, np.generic.item, getattr(self, name))
            try:
                vars(self)[name] = TypeAdapter(annotation).validate_python(value, strict=isinstance(value, str))
            except ValidationError as error:
                raise RunError(f"invalid {name} {value!r}: {error.errors()[0]['msg']}") from None


# ---- Algorithm ----


class Batch(NamedTuple):
    """B normalized transitions, ordered by environment, then time."""

    obs: Tensor  # [B, obs_size]
    action: Tensor  # [B, action_size]
    reward: Tensor  # [B]
    next_obs: Tensor  # [B, obs_size]; before any reset
    terminated: Tensor  # [B]; V(next_obs) = 0. False on truncation
    segment_end: Tensor  # [B]; the next row does not continue this trajectory


def compute_discounted_sums(terms: Tensor, segment_end: Tensor, discount: float) -> Tensor:
    """yₜ = xₜ + discount · yₜ₊₁ within each segment."""
    sums, ends = terms.tolist(), segment_end.tolist()
    for t in reversed(range(len(sums) - 1)):
        if not ends[t]:
            sums[t] += discount * sums[t + 1]
    return terms.new_tensor(sums)


def compute_returns(batch: Batch, gamma: float, reward_to_go: bool) -> Tensor:
    """Return Gₜ = Σₖ γᵏ rₜ₊ₖ for each step, or its episode's R(τ) = G₀."""
    returns = compute_discounted_sums(batch.reward, batch.segment_end, gamma)
    episode_start = batch.segment_end.roll(1)
    return returns if reward_to_go else returns[episode_start][episode_start.cumsum(0) - 1]


def update_policy(policy: Any, optimizer: optim.Optimizer, batch: Batch, weights: Tensor, args: Args) -> dict:
    """Ascend ĝ = (1/m) Σ weightₜ ∇log π(aₜ|sₜ), summed over all steps of the m episodes."""
    policy.train()
    pi = policy(batch.obs)
    bound_penalty = args.bound_coef * policy.compute_bound_penalty(pi)
    loss = (bound_penalty - weights * pi.log_prob(batch.action)).sum() / batch.segment_end.sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    policy.eval()
    return {"policy_loss": loss, "entropy": pi.entropy().mean()}


def update_critic(critic: nn.Module, optimizer: optim.Optimizer, obs: Tensor, targets: Tensor, args: Args) -> dict:
    critic.train()
    for indices in iterate_minibatches(len(targets), args.critic_epochs, args.num_minibatches):
        loss = 0.5 * nn.functional.mse_loss(critic(obs[indices]), targets[indices])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    critic.eval()
    return {"value_loss": loss}


def train(args: Args, make_env: EnvFactory = None) -> Agent:
    """Sample m complete episodes, compute their returns, and take one gradient step."""
    with ExitStack() as stack:
        run = Run(args, make_env, EpisodeCollector, stack)
        policy = run.agent.policy
        critic = build_mlp(run.agent.obs_size, 1, args).append(nn.Flatten(0)).to(run.agent.device).eval()
        default_lr = 5e-3 if isinstance(policy, GaussianPolicy) else 2e-3  # gradient noise makes logits drift
        learning_rate = default_lr if args.learning_rate is None else args.learning_rate
        optimizer = OPTIMIZERS[args.optimizer](policy.parameters(), learning_rate)
        critic_optimizer = OPTIMIZERS["adam"](critic.parameters(), args.critic_learning_rate)
        run.register_state(optimizer=optimizer, critic=critic, critic_optimizer=critic_optimizer)
        while run.step < args.total_timesteps:
            run.anneal_learning_rates()
            rollout = run.collector.collect_rollout(run.agent.state_dict(), run.step)
            batch = normalize_rollout(rollout, run)
            returns = compute_returns(batch, args.gamma, args.reward_to_go)
            advantages = returns - critic(batch.obs).detach()  # b(s) is fitted afterward, so it adds no bias
            metrics = update_policy(policy, optimizer, batch, advantages, args)
            metrics |= update_critic(critic, critic_optimizer, batch.obs, returns, args)
            metrics["explained_variance"] = 1 - advantages.var(correction=0) / returns.var(correction=0)
            run.finish_iteration(rollout, metrics)
        if eval_returns := run_evaluation(run.agent, run.collector.env, args, run.run_dir):
            run.writer.add_scalar("eval/episodic_return", np.mean(eval_returns), run.step)
    return run.agent


def iterate_minibatches(batch_size: int, epochs: int, num_minibatches: int) -> Iterator[Tensor]:
    for _ in range(epochs):
        yield from torch.randperm(batch_size).tensor_split(min(num_minibatches, batch_size))


# ---- Networks ----


def build_mlp(input_size: int, output_size: int, args: Args) -> nn.Sequential:
    net = nn.Sequential()
    for width in args.hidden_sizes:
        linear, norm = nn.Linear(input_size, width), nn.LayerNorm(width, elementwise_affine=False)
        nn.init.orthogonal_(linear.weight, np.sqrt(2))
        net.extend([linear, norm, nn.SiLU()] if args.layer_norm else [linear, nn.Tanh()])
        input_size = width
    head = nn.Linear(input_size, output_size)
    for p in head.parameters():
        nn.init.zeros_(p)
    return net.append(head)


class GaussianPolicy(nn.Module):
    """π(a|s) for a Box, in units where finite bounds are ±1."""

    def __init__(self, obs_size: int, space: spaces.Box, args: Args):
        super().__init__()
        self.net = build_mlp(obs_size, space.low.size, args)
        self.log_std = nn.Parameter(torch.full([space.low.size], np.log(args.init_std)))
        self.bounds = low, high = torch.tensor(np.array([space.low, space.high], float)).clamp(-1e18, 1e18)
        is_bounded = high - low < 1e15  # a huge bound means none
        self.offset = torch.where(is_bounded, (low + high) / 2, low.clamp(min=0).minimum(high))
        self.scale = torch.where(is_bounded & (high > low), (high - low) / 2, 1)
        self.signature = ["Box", low.tolist(), high.tolist()]

    def forward(self, obs: Tensor) -> Distribution:
        return Independent(Normal(self.net(obs), self.log_std.exp(), validate_args=False), 1)

    def compute_bound_penalty(self, pi: Distribution, min_std: float = 0) -> Tensor:
        """Penalize an out-of-bounds mean, where clipping hides the gradient, and ‖σ‖ < min_std."""
        excess = pi.mean - pi.mean.clamp(*((self.bounds - self.offset) / self.scale).view(2, -1).to(pi.mean))
        return (excess.square().sum(1) + (min_std - pi.stddev.norm(dim=1)).relu()).mean()


class CategoricalPolicy(nn.Module):
    def __init__(self, obs_size: int, space: Any, args: Args):
        super().__init__()
        counts = np.full(space.shape, space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2))
        self.padding = nn.Buffer(-1e9 * torch.tensor(np.arange(counts.max()) >= counts.reshape(-1, 1)))
        self.net = build_mlp(obs_size, self.padding.numel(), args)
        self.offset, self.scale, self.bounds = torch.tensor(getattr(space, "start", 0)), 1, (-np.inf, np.inf)
        self.signature = [type(space).__name__, counts.tolist(), self.offset.tolist()]

    def forward(self, obs: Tensor) -> Distribution:
        logits = self.net(obs).view(-1, *self.padding.shape).clamp(-40, 40) + self.padding  # keeps the KL finite
        return Independent(Categorical(logits=logits, validate_args=False), 1)

    def compute_bound_penalty(self, *_: Any) -> float:
        return 0


class RunningMeanStd(nn.Module):
    def __init__(self, *shape: int):
        super().__init__()
        self.count, self.mean, self.var = (nn.Buffer(torch.zeros(s).double()) for s in ((), shape, shape))

    def update(self, rows: Tensor, scale: float = 1) -> None:
        self.count.add_(scale * len(rows))
        weight, delta = scale * len(rows) / self.count, rows.mean(0) - self.mean
        self.mean.add_(weight * delta)
        self.var.lerp_(rows.var(0, correction=0) + (1 - weight) * delta**2, weight)


class Agent(nn.Module):
    """Maps flat raw observations to environment actions."""

    def __init__(self, env: gym.Env, args: Args, device: str = "cpu"):
        super().__init__()
        self.obs_space, self.norm_obs, space = env.observation_space, args.norm_obs, env.action_space
        with convert_errors(f"add a wrapper to flatten {self.obs_space} or {space}", Exception):
            self.obs_size, self.action_shape = spaces.flatdim(self.obs_space), tuple(space.shape)
        self.obs_moments, self.action_dtype = RunningMeanStd(self.obs_size), getattr(torch, str(space.dtype))
        policy_type: Any = GaussianPolicy if isinstance(space, spaces.Box) else CategoricalPolicy
        self.policy = policy_type(self.obs_size, space, args).eval()
        self.spaces = [describe_space(self.obs_space), self.policy.signature]
        if device == "auto":
            is_large = sum(p.numel() for p in self.parameters()) >= 250_000
            device = "cuda" if is_large and torch.cuda.is_available() else "cpu"
        with convert_errors(f"cannot use device {device}", Exception):
            self.device = next(self.policy.to(device).parameters()).device

    def normalize_obs(self, obs: Tensor) -> Tensor:
        if self.norm_obs:  # a constant feature becomes 0
            mean, std = self.obs_moments.mean, self.obs_moments.var.sqrt()
            obs = torch.where(std > 1e-11 * mean.abs(), (obs.double() - mean) / std, 0).clamp(-10, 10)
        return obs.to(self.device, torch.float32)

    def to_env_actions(self, actions: Tensor) -> Tensor:
        actions = self.policy.offset + self.policy.scale * actions.cpu().double().view(-1, *self.action_shape)
        actions = actions.clamp(*self.policy.bounds)
        return (actions if self.action_dtype.is_floating_point else actions.round()).to(self.action_dtype)

    def forward(self, obs: Tensor, deterministic: bool = True) -> Tensor:
        pi = self.policy(self.normalize_obs(obs))
        return self.to_env_actions(pi.mode if deterministic else pi.sample())

    @torch.inference_mode()
    def act(self, obs: Any, deterministic: bool = True) -> Any:
        obs = spaces.flatten(self.obs_space, obs)
        if len(obs) != self.obs_size or not np.isfinite(obs).all():
            raise RunError(f"obs is not {self.obs_size} finite values")
        return self(torch.from_numpy(obs[None]), deterministic).numpy()[0]


# ---- Rollouts ----


def create_env(args: Args, make_env: EnvFactory = None) -> gym.Env:
    """Build every environment. Add wrappers here."""
    mujoco.set_mju_user_warning(warnings.warn)  # not MUJOCO_LOG.TXT
    if not make_env and args.env_id != "custom":
        kwargs = asdict(args)["env_kwargs"] | ({"render_mode": "rgb_array"} if args.capture_video else {})
        with convert_errors(f"cannot make {args.env_id}", gym.error.Error, ImportError, TypeError, ValueError):
            env = gym.make(args.env_id, **kwargs)
    elif callable(make_env) and isinstance(env := make_env(), gym.Env):
        env = gym.wrappers.PassiveEnvChecker(env)
    else:
        raise RunError("a custom environment needs a make_env that returns one gym.Env")
    return env


class EpisodeCollector:
    def __init__(self, args: Args, make_env: EnvFactory, step: int, stack: ExitStack):
        envs = {i: stack.enter_context(create_env(args, make_env)) for i in range(args.num_envs)}
        if len({id(env.unwrapped) for env in envs.values()}) < len(envs):
            raise RunError("make_env must return a new environment on each call")
        self.args, self.env, self.agent = args, envs[min(envs)], Agent(envs[min(envs)], args)
        self.envs = {i: gym.wrappers.FlattenObservation(env) for i, env in envs.items()}
        with convert_errors("cannot reset the environment", TypeError):
            self.obs = {i: env.reset(seed=hash((args.seed, step, i)) % 2**31)[0] for i, env in self.envs.items()}
        self.stats = dict.fromkeys(envs, (0.0, 0, 0.0))  # episode return, length, discounted return

    def collect_rollout(self, agent_state: dict, step: int) -> dict:
        """Run one complete episode in each environment."""
        agent, args, running = self.agent, self.args, dict(self.envs)
        agent.load_state_dict({name: torch.as_tensor(x) for name, x in agent_state.items()})
        trajectories: dict[int, list] = {i: [] for i in self.envs}
        for _ in range(self.env.spec and self.env.spec.max_episode_steps or 30_000):
            obs = np.array(list(self.obs.values()))
            with torch.inference_mode():
                sample = agent.policy(agent.normalize_obs(torch.from_numpy(obs)).nan_to_num()).sample()
                actions, env_actions = sample.numpy(), agent.to_env_actions(sample).numpy()
            for i, env in list(running.items()):  # an environment leaves running when its episode ends
                next_obs, reward, terminated, truncated, info = env.step(env_actions[i])
                reward, done = np.float64(reward).item(), bool(terminated or truncated)
                total, length, discounted = self.stats[i]
                stats = total + reward, length + 1, args.gamma * discounted + reward
                row = dict(obs=obs[i], action=actions[i], reward=reward, next_obs=next_obs, terminated=bool(terminated))
                trajectories[i].append(dict(row, done=done, segment_end=done, stats=stats))
                self.obs[i], self.stats[i] = (running.pop(i).reset()[0], (0, 0, 0)) if done else (next_obs, stats)
            if not running:
                rows = sum(trajectories.values(), [])
                return {name: np.array([row[name] for row in rows]) for name in rows[0]}
        raise RunError("an episode did not end: set max_episode_steps in env_kwargs")


def normalize_rollout(rollout: dict, run: Run) -> Batch:
    """Normalize as in acting, then update the statistics, whose drift is annealed too."""
    for name in "reward", "next_obs", "obs":
        if not np.isfinite(rollout[name]).all():
            raise RunError(f"{name} is not finite after step {run.step}")
    run.is_updating = True  # defers signals and checkpoints
    columns = {name: torch.from_numpy(x) for name, x in rollout.items()}
    columns |= {name: run.agent.normalize_obs(columns[name]) for name in ("obs", "next_obs")}
    run.pending_obs.extend(rollout["obs"] if run.args.norm_obs else [])
    if len(run.pending_obs) >= 20 * run.args.num_envs:  # enough to detect outliers
        obs, run.pending_obs = np.array(run.pending_obs, float), []
        low, high = np.quantile(obs, [0.1, 0.9], axis=0)
        margin = np.where(high > low, 10 * (high - low), np.inf)
        run.agent.obs_moments.update(torch.from_numpy(obs.clip(low - margin, high + margin)), run.lr_factor**3)
    run.return_moments.update(columns["stats"][:, 2])
    return_rms = (run.return_moments.mean**2 + run.return_moments.var).sqrt()
    columns["reward"] = (columns["reward"] / (return_rms if return_rms and run.args.norm_reward else 1)).float()
    return Batch(*(columns[name].to(run.agent.device) for name in Batch._fields))


# ---- Logging, checkpoints and the command line ----

CHECKPOINT_FORMAT = 1
CHECKPOINT_INTERVAL_SECONDS = 10
NETWORK_ARGS = {"hidden_sizes", "layer_norm", "init_std", "norm_obs", "norm_reward"}
TRANSIENT_ARGS = {"device", "num_workers", "run_dir", "resume", "evaluate", "capture_video"}


class RunError(ValueError):
    """The CLI reports it without a traceback."""


@contextmanager
def convert_errors(context: str, *error_types: type[Exception]) -> Iterator[None]:
    try:
        yield
    except error_types as error:
        raise RunError(" ".join(f"{context}: {error}".split())) from error


class Run:
    def __init__(self, args: Args, make_env: EnvFactory, collector_type: Any, stack: ExitStack):
        self.args = args = replace(args, env_id="custom", env_kwargs={}) if make_env else args
        name = f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns()}"
        self.run_dir = resolve_run_dir(args.run_dir or args.resume or "runs/" + re.sub(r"[^\w.-]", "-", name))
        source_dir = args.resume and resolve_run_dir(args.resume)
        self.checkpoint = read_resumed_state(args) if source_dir else {}
        self.step, self.scalars = self.checkpoint.get("step", 0), self.checkpoint.get("scalars", {})
        prepare_process(hash((args.seed, self.step, -1)), stack)
        self.collector = collector_type(args, make_env, self.step, stack)
        env, self.return_moments = self.collector.env, RunningMeanStd()
        self.agent = load(source_dir, env, args.device) if source_dir else Agent(env, args, args.device)
        if args.capture_video:
            write_video(env, "<bytes>", [None])  # fail before training
        with convert_errors(f"cannot write to {self.run_dir}", OSError):
            stack.enter_context(filelock.FileLock(self.run_dir / "lock", timeout=0))
            step = read_checkpoint(self.run_dir)["step"] if (self.run_dir / "checkpoint.pt").exists() else 0
            if step != (0 if args.run_dir else self.step):
                raise RunError(f"{self.run_dir} has a checkpoint at step {step}: resume it")
            self.writer = SummaryWriter(self.run_dir, purge_step=self.step + 1)
        stack.callback(convert_errors("cannot write the log", OSError)(self.writer.close))
        self.writer.add_text("hyperparameters", f"    {args}", self.step)
        self.lr_factor = 1.0
        self.stack, self.is_updating, self.stop_signal = stack, False, 0
        self.start_time, self.recent_returns, self.pending_obs = time.time(), list[float](), list[Any]()
        print(f"device: {self.agent.device}, run directory: {self.run_dir}")

    def register_state(self, **parts: Any) -> None:
        """Checkpoint and restore these modules and optimizers."""
        self.parts = {"agent": self.agent, "return_moments": self.return_moments, **parts}
        for name in self.parts.keys() & self.checkpoint:
            self.parts[name].load_state_dict(self.checkpoint[name])
        self.param_groups = [group for part in parts.values() for group in getattr(part, "param_groups", [])]
        self.save_checkpoint()
        for number in signal.valid_signals() & {1, 2, 15}:  # SIGHUP, SIGINT, SIGTERM
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) != signal.SIG_IGN:
                self.stack.callback(signal.signal, number, signal.signal(number, self.handle_signal))
        self.stack.callback(lambda: None if self.is_updating else self.save_checkpoint())

    def anneal_learning_rates(self) -> None:
        self.lr_factor = 1 - self.step / self.args.total_timesteps if self.args.anneal_lr else 1
        for group in self.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * self.lr_factor

    def finish_iteration(self, rollout: dict, metrics: dict) -> None:
        if not nn.utils.get_total_norm([*self.agent.parameters(), *self.param_groups[-1]["params"]]).isfinite():
            raise RunError(f"the weights are not finite at step {self.step}")
        self.step, self.is_updating = self.step + len(rollout["obs"]), False
        log_iteration(self, rollout["stats"][rollout["done"]], metrics)
        if self.stop_signal:
            self.handle_signal(self.stop_signal)
        if time.time() > self.next_save_time or self.step >= self.args.total_timesteps:
            self.save_checkpoint()
            print(f"step {self.step}, training return: {np.mean(self.recent_returns or np.nan):.1f}", flush=True)

    def handle_signal(self, number: int, _frame: Any = None) -> None:
        self.stop_signal = number
        if not self.is_updating:
            signal.signal(number, signal.SIG_IGN)  # a repeat must not interrupt the save
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def save_checkpoint(self) -> None:
        args = {name: value for name, value in asdict(self.args).items() if name not in TRANSIENT_ARGS}
        state = dict(format=CHECKPOINT_FORMAT, script=Args.exp_name, args=args, step=self.step, scalars=self.scalars)
        state |= {name: part.state_dict() for name, part in self.parts.items()}
        with convert_errors(f"cannot write to {self.run_dir}", Exception):
            with open(self.run_dir / "checkpoint.tmp", "wb") as file:
                torch.save(state | {"spaces": self.agent.spaces}, file)
                os.fsync(file)
            torch.load(file.name, "cpu")  # verify that it loads
            os.replace(file.name, self.run_dir / "checkpoint.pt")
            self.writer.flush()
        self.next_save_time = time.time() + CHECKPOINT_INTERVAL_SECONDS


def log_iteration(run: Run, episodes: np.ndarray, metrics: dict) -> None:
    scalars = {f"losses/{name}": value for name, value in metrics.items()}
    scalars["charts/SPS"] = (run.step - run.checkpoint.get("step", 0)) / (time.time() - run.start_time)
    scalars["charts/learning_rate"] = run.param_groups[0]["lr"]
    if len(episodes):
        scalars["charts/episodic_return"], scalars["charts/episodic_length"], _ = episodes.mean(0)
        scalars["charts/episodes"] = len(episodes)
        run.recent_returns = [*run.recent_returns, *episodes[:, 0]][-20:]
    for tag, value in scalars.items():
        run.writer.add_scalar(tag, value, run.step)


def prepare_process(seed: int, stack: ExitStack) -> None:
    """Set process-wide state until the stack closes."""
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    for set_seed in random.seed, np.random.seed, torch.default_generator.manual_seed:
        set_seed(seed % 2**32)
    torch.set_num_threads(1)
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("error", r".*(old step API|returned by `env.reset)")
    stack.enter_context(convert_errors("invalid environment", Warning))


def describe_space(space: Any) -> list:
    parts = getattr(space, "spaces", ())
    layouts = [[str(k), describe_space(x)] for k, x in (parts.items() if isinstance(parts, dict) else enumerate(parts))]
    return [f"{type(space).__name__}{space.shape}", spaces.flatdim(space), *layouts]


def resolve_run_dir(path: str | Path) -> Path:
    return Path(str(path).removesuffix("checkpoint.pt")).expanduser().resolve()


def read_checkpoint(run_dir: Any) -> dict:
    path = resolve_run_dir(run_dir) / "checkpoint.pt"
    with convert_errors(f"cannot load {path}", Exception), zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch.load ignores checksums
            raise ValueError("it is damaged")
        state = torch.load(path, "cpu", weights_only=True)
        if state["format"] > CHECKPOINT_FORMAT or state["script"] != Args.exp_name:
            raise ValueError(f"it needs {state['script']}.py with format {state['format']}")
    return state | {"args": {"optimizer": "adam"} | state["args"]}  # absent in older runs


def read_resumed_state(args: Args) -> dict:
    state = read_checkpoint(args.resume)
    changed = {k for k, v in state["args"].items() if getattr(args, k) != v} - {"total_timesteps", "eval_episodes"}
    if fixed := changed & NETWORK_ARGS if args.run_dir else changed:
        raise RunError(f"cannot change {fixed}; a new run_dir allows all but {NETWORK_ARGS}")
    if args.total_timesteps < min(state["step"], state["args"]["total_timesteps"]) + bool(args.run_dir):
        raise RunError(f"total_timesteps must exceed the saved step, {state['step']}")
    # New optimizers and scalars apply the changes.
    return {k: v for k, v in state.items() if not (changed and k.endswith(("optimizer", "scalars")))}


def load_args(run_dir: str | Path, /, **changes: Any) -> Args:
    saved = read_checkpoint(run_dir)["args"] | {"resume": run_dir}
    return Args(**saved | changes | {"env_kwargs": saved["env_kwargs"] | changes.get("env_kwargs", {})})


def load(run_dir: str | Path, env: gym.Env, device: str = "cpu") -> Agent:
    state, agent = read_checkpoint(run_dir), Agent(env, load_args(run_dir), device)
    if state["spaces"] != agent.spaces:
        raise RunError(f"the run has spaces {state['spaces']}, not {agent.spaces}")
    agent.load_state_dict(state["agent"])
    return agent


def run_episode(agent: Agent, env: gym.Env, seed: Any, deterministic: bool = True) -> Iterator[float]:
    obs, _ = env.reset(seed=seed)
    for _ in range(env.spec and env.spec.max_episode_steps or 30_000):
        obs, reward, terminated, truncated, info = env.step(agent.act(obs, deterministic))
        yield np.float64(reward).item()
        if terminated or truncated:
            return


def evaluate(agent: Agent, env: gym.Env, episodes: int = 10, seed: Any = 0, deterministic: bool = True) -> list[float]:
    return [sum(run_episode(agent, env, None if i else seed, deterministic)) for i in range(episodes)]


def write_video(env: Any, path: str | Path, steps: Any) -> None:
    with suppress(AttributeError, KeyError):
        env.unwrapped.mujoco_renderer.camera_id = env.unwrapped.model.camera("track").id
    with convert_errors("video needs imageio[ffmpeg] and render_mode rgb_array", Exception):
        with imageio.v2.get_writer(path, "mp4", fps=env.metadata.get("render_fps", 30), macro_block_size=2) as video:
            for _ in steps:
                video.append_data(env.render())


def run_evaluation(agent: Agent, env: gym.Env, args: Args, run_dir: Path) -> list[float]:
    if returns := evaluate(agent, env, args.eval_episodes, args.seed):
        print(f"deterministic return: {np.mean(returns):.1f} +- {np.std(returns):.1f}")
    if args.capture_video:
        write_video(env, run_dir / "video.mp4", run_episode(agent, env, args.seed))
    return returns


def main(**defaults: Any) -> None:
    sys.path.insert(0, os.getcwd())
    threading.excepthook = lambda e: e.exc_type is OSError or threading.__excepthook__(e)  # TensorBoard re-raises
    try:
        args = tyro.cli(Args, default=Args(**defaults))
        if path := args.resume or args.evaluate:  # flags override saved settings
            args = load_args(path, **asdict(tyro.cli(Args, default=load_args(path, resume=None, **defaults))))
        if args.evaluate:
            run_dir = resolve_run_dir(args.evaluate)
            with create_env(args) as env:
                run_evaluation(load(run_dir, env, args.device), env, args, run_dir)
        else:
            train(args)
    except (RunError, KeyboardInterrupt) as error:
        sys.exit(f"error: {error}" if isinstance(error, RunError) else 130)


if __name__ == "__main__":
    main()
