"""The benchmarks reuse a result only for the same settings and code, and average returns by episode."""

from dataclasses import replace

import pytest
import tyro

import ppo_clip
from benchmarks import run, speed
from benchmarks.recipes import apply_hunk

JOB = run.Job("ppo_clip", "Hopper-v4")


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 2},
        {"env_id": "Ant-v4"},
        {"flags": "--gamma 0.9"},
        {"script": "ppo_kl"},
        {"recipe": "Unnormalized advantages"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_result_is_not_reused_for_other_settings_or_code(change, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "RESULTS", tmp_path)
    run.append_result("training", {"key": JOB.compute_key(), "training_return": 7})
    assert run.find_results([JOB])[0]["training_return"] == 7
    with pytest.raises(KeyError):
        run.find_results([replace(JOB, **change)])
    assert list(run.find_missing_jobs([JOB, replace(JOB, **change)]).values()) == [replace(JOB, **change)]


def test_the_key_ignores_comments_and_the_spelling_of_flags(monkeypatch):
    key, source = JOB.compute_key(), JOB.read_source()
    monkeypatch.setattr(run.Job, "read_source", lambda _: f"# a comment\n{source}")
    assert replace(JOB, flags="--total-timesteps 1e6").compute_key() == key


def test_a_patch_that_does_not_apply_is_an_error():
    with pytest.raises(ValueError, match="matches 0 times"):
        apply_hunk("x = 1\n", "-x = 2\n+x = 3\n")


def test_a_curve_weights_each_batch_by_its_episode_count():
    curve = run.compute_curve([10, 20, 60], returns=[1, 5, 9], weights=[3, 1, 2], total_steps=60, point_count=3)
    assert curve == [2, None, 9]


def test_the_average_return_includes_the_intervals_without_an_episode():
    curve = [0] * 25 + [100] + [None] * 23 + [100]
    assert run.compute_average_return({"curve": curve}) == 50


def test_the_large_batch_row_has_10_times_the_default_batch():
    args, defaults = tyro.cli(ppo_clip.Args, args=speed.SCALING["10 times the batch"][0].split()), ppo_clip.Args()
    assert args.num_envs * args.num_steps == 10 * defaults.num_envs * defaults.num_steps
