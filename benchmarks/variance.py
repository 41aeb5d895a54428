"""The variance of four estimators of one policy's gradient on CartPole: python -m benchmarks.variance."""

from collections import defaultdict
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import torch
from torch import nn

import reinforce_baseline as script
from benchmarks.run import REPORT_SEEDS, append_result, compute_scripts_key
from trpo import compute_flat_gradient, compute_gae

POLICY_BATCHES, CRITIC_BATCHES, TOTAL_BATCHES = 5, 25, 45
KEY = compute_scripts_key(["reinforce_baseline", "trpo"])


def measure_gradient_variances(seed: int) -> dict[str, float]:
    """Train a policy briefly and freeze it, fit a critic to it, then estimate the gradient from each new episode."""
    estimates = defaultdict(list)
    with TemporaryDirectory() as run_dir, ExitStack() as stack:
        args = script.Args(seed=seed, norm_obs=False, run_dir=run_dir)  # running statistics would change the policy
        run = script.Run(args, None, script.EpisodeCollector, stack)
        policy, critic = run.agent.policy, script.build_mlp(run.agent.obs_size, 1, args).append(nn.Flatten(0))
        optimizer = script.OPTIMIZERS["adam"](policy.parameters(), 5e-3)
        critic_optimizer = script.OPTIMIZERS["adam"](critic.parameters(), args.critic_learning_rate)
        for index in range(TOTAL_BATCHES):
            batch = script.normalize_rollout(run.collector.collect_rollout(run.agent.state_dict(), 0), run)
            returns = script.compute_returns(batch, args.gamma, reward_to_go=True)
            estimator_weights = {
                "whole return": script.compute_returns(batch, args.gamma, reward_to_go=False),
                "reward-to-go": returns,
                "baseline": returns - critic(batch.obs).detach(),
                "TD error": compute_gae(critic, batch, args.gamma, gae_lambda=0)[0],  # type: ignore[arg-type]
            }
            if index < POLICY_BATCHES:
                script.update_policy(policy, optimizer, batch, estimator_weights["baseline"], args)
            if index < CRITIC_BATCHES:
                script.update_critic(critic, critic_optimizer, batch.obs, returns, args)
                continue
            for rows in torch.arange(len(returns)).tensor_split(batch.segment_end.nonzero()[:-1, 0] + 1):
                for name, weights in estimator_weights.items():
                    objective = weights[rows] @ policy(batch.obs[rows]).log_prob(batch.action[rows])
                    estimates[name].append(compute_flat_gradient(objective, policy))
    return {name: float(torch.stack(rows).var(0).sum()) for name, rows in estimates.items()}


if __name__ == "__main__":
    variances = [measure_gradient_variances(seed) for seed in REPORT_SEEDS]
    append_result("variance", {"key": KEY, "seeds": REPORT_SEEDS, "variances": variances})
