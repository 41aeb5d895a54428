"""The command line, the Python interface, the scripts as standalone files, and the docs that describe them."""

import ast
import re
import shlex
import shutil
import tomllib
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import tyro
from gymnasium.spaces import Discrete

import ppo_clip
import trpo
from envs import Bandit, Counter, OldResetResult, OldResetSignature, OldStep
from helpers import (
    ENVIRON,
    ROOT,
    SCRIPTS,
    find_code_blocks,
    parametrize_scripts,
    read_checkpoint,
    read_events,
    read_source,
    run_python_checked,
    train_small,
)

# ---- Invalid input ----

INVALID_FLAGS = {
    "--env-id Nope-v0": "Nope",
    "--env-id no_such_module:E-v0": "no_such_module",
    "--env-id a:b:E-v0": "cannot make a:b:E-v0",
    "--env-id Hopper-v2": "cannot make Hopper-v2",
    "--env-id envs:NeedsExtra-v0": "a_package_that_is_not_installed",
    "--env-id envs:SequenceObs-v0": "add a wrapper.*Sequence",
    "--env-id envs:Mission-v0": "add a wrapper.*MissionSpace",
    "--env-id envs:TextAction-v0": "add a wrapper.*Text",
    "--env-id envs:OldResetSignature-v0": "reset.*seed",
    "--env-id envs:OldResetResult-v0": r"reset.*\(obs, info\)",
    "--env-id envs:ns/Counter-v0 --capture-video": "render_mode",
    '--env-kwargs {"size":5}': "size",
    '--env-kwargs {"max_episode_steps":0}': "max_episode_steps",
    "--env-kwargs {size:5}": "env-kwargs",
    "--env-kwargs [1]": "env_kwargs.*dictionary",
    "--gamma 1.5": "gamma 1.5.*less than or equal to 1",
    "--gamma nan": "gamma nan",
    "--learning-rate inf": "learning_rate.*finite",
    "--init-std 0": "init_std.*greater than 0",
    "--num-envs 0": "num_envs",
    "--num-envs 1e9": "num_envs.*10000",
    "--total-timesteps 2.5": "total_timesteps.*integer",
    "--total-timesteps inf": "total_timesteps.*finite",
    "--total-timesteps many": "total-timesteps",
    "--seed -1": "seed",
    "--hidden-sizes 64 0": "hidden_sizes",
    "--hidden-sizes 1000000 1000000": "hidden_sizes.*10000",
    "--device cuda:99": "device cuda:99",
    "--device gpu": "device gpu.*cpu, cuda",
    "--resume nowhere": "nowhere.*No such file",
    "--evaluate nowhere": "nowhere.*No such file",
    "--resume ''": "resume.*1 character",
    "--run-dir ''": "run_dir.*1 character",
}


@pytest.mark.filterwarnings("ignore:.*Current gymnasium version")
@pytest.mark.parametrize("flags", INVALID_FLAGS)
def test_invalid_flag_is_named_and_leaves_no_files(script, flags, get_cli_error):
    error = get_cli_error(script, *(word.strip("'") for word in flags.split()))
    assert re.search(INVALID_FLAGS[flags], error) and "\n" not in error
    assert not list(Path().iterdir())


@pytest.mark.parametrize("flag", ["--num-steps", "--num-workers"])
def test_size_limits(flag, get_cli_error):
    assert "less than or equal to" in get_cli_error(ppo_clip, flag, "1e9")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--resume run --gamma 0.5", "cannot change {'gamma'}"),
        ("--resume run --run-dir new --total-timesteps 1e3 --no-norm-obs", "cannot change {'norm_obs'}"),
        ("--resume run --run-dir new --total-timesteps 1e3 --env-id Acrobot-v1", "has spaces"),
        ("--resume run --run-dir new", "total_timesteps must exceed"),
        ("--resume run --total-timesteps 10", "total_timesteps must exceed"),
        ("--evaluate run --env-id Acrobot-v1", "has spaces"),
    ],
)
def test_invalid_change_to_a_saved_run(script, flags, message, get_cli_error):
    train_small(script, run_dir="run")
    assert message in get_cli_error(script, *flags.split())
    assert not Path("new").exists()


def test_unusable_checkpoint(script, get_cli_error):
    train_small(script, run_dir="run")
    path, checkpoint = Path("run/checkpoint.pt"), read_checkpoint()
    assert f"{script.__name__}.py" in get_cli_error(trpo, "--resume", "run")
    path.write_bytes(path.read_bytes()[:-100])
    assert "cannot load" in get_cli_error(script, "--evaluate", "run")
    torch.save(checkpoint | {"format": 2}, path)
    assert "format 2" in get_cli_error(script, "--resume", "run")


@pytest.mark.parametrize(
    "settings", [{"gamma": "0.9"}, {"norm_obs": "False"}, {"resume": ""}, {"optimizer": "lbfgs"}], ids=str
)
def test_invalid_args_raise(script, settings):
    with pytest.raises(script.RunError, match=next(iter(settings))):
        script.Args(**settings)


@pytest.mark.filterwarnings("ignore:.*Current gymnasium version")
@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (Counter(3), "needs a make_env"),
        (lambda: gym.make_vec("CartPole-v1", 2), "one gym.Env"),
        (lambda shared=Counter(3): shared, "a new environment"),  # noqa: B008
        (OldStep, "old step API"),
        (lambda: gym.make("OldStep-v0"), "old step API"),
        (OldResetSignature, "reset.*seed"),
        (OldResetResult, r"\(obs, info\)"),
    ],
)
def test_invalid_make_env_raises(script, make_env, message):
    with pytest.raises(script.RunError, match=message):
        train_small(script, make_env)


def test_exception_in_the_environment_keeps_its_traceback(script, run_cli):
    with pytest.raises(ZeroDivisionError):
        run_cli(script, "--env-id", "envs:Faulty-v0", "--env-kwargs", '{"fault": "raise"}')


# ---- Valid input and output ----


@pytest.mark.parametrize("total_timesteps", ["4e2", "4_00", "400.0"])
def test_values_as_people_type_them(script, total_timesteps, run_cli, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    flags = ["--env-kwargs", '{"sutton_barto_reward": true}', "--hidden-sizes", "8", "1e1", "--num-envs", "2"]
    run_cli(script, "--total-timesteps", total_timesteps, "--run-dir=~/my {run} é", *flags)
    args = read_checkpoint("home/my {run} é")["args"]
    assert (args["total_timesteps"], args["hidden_sizes"]) == (400, (8, 10))
    assert re.fullmatch(
        r"device: cpu, run directory: .*/home/my {run} é\nstep \d+, training return: -1.0\n"
        r"deterministic return: -1.0 \+- 0.0\n",
        capsys.readouterr().out,
    )
    run_cli(script, "--evaluate", "~/my {run} é", "--eval-episodes", "2")
    assert capsys.readouterr().out == "deterministic return: -1.0 +- 0.0\n"


def test_env_kwargs_merge_over_the_saved_ones(script, run_cli, capsys):
    env_kwargs = {"terminate_at": None, "max_episode_steps": 10}
    train_small(script, env_id="envs:ns/Counter-v0", env_kwargs=env_kwargs, run_dir="run")
    run_cli(script, "--evaluate", "run", "--env-kwargs", '{"max_episode_steps": 100}', "--eval-episodes", "1")
    assert "deterministic return: 100.0" in capsys.readouterr().out


def test_stochastic_evaluation(script):
    env = Bandit(Discrete(2), lambda obs, action: float(action))
    agent = script.Agent(env, script.Args())
    assert set(script.evaluate(agent, env, 50)) == {0}
    assert set(script.evaluate(agent, env, 50, deterministic=False)) == {0, 1}


def test_settings_are_in_tensorboard(script):
    train_small(script, gamma=0.875, run_dir="run")
    (event,) = read_events().Tensors("hyperparameters/text_summary")
    assert "gamma=0.875" in event.tensor_proto.string_val[0].decode()


@parametrize_scripts(*SCRIPTS)
def test_help_gives_the_symbols(script, run_cli, capsys):
    with pytest.raises(SystemExit):
        run_cli(script, "--help")
    assert "γ, discount factor" in capsys.readouterr().out


def test_normal_run_warns_once_and_leaves_only_its_directory():
    flags = "--env-id HalfCheetah-v4 --total-timesteps 64 --num-workers 2 --eval-episodes 1 --run-dir run"
    Path("tmp").mkdir()
    result = run_python_checked(ppo_clip.__file__, *flags.split(), env=ENVIRON | {"TMPDIR": str(Path("tmp").resolve())})
    warning_lines = [line for line in result.stderr.splitlines() if not line.startswith(" ")]
    assert [re.search("out of date|settotalmass|$", line)[0] for line in warning_lines] == [
        "out of date",
        "settotalmass",
    ]
    assert result.stdout.splitlines()[-1].startswith("deterministic return")
    assert {path.parent for path in Path().rglob("*") if path.is_file()} == {Path("run")}


# ---- Video ----

needs_video = pytest.mark.skipif(not all(map(find_spec, ["imageio_ffmpeg", "pygame"])), reason="needs the video extra")


@needs_video
def test_video_shows_a_moving_agent(script, run_cli, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    train_small(script, run_dir="run", capture_video=True)
    Path("run/video.mp4").unlink()
    run_cli(script, "--evaluate", "run", "--capture-video", "--eval-episodes", "0")
    frames = script.imageio.v2.mimread("run/video.mp4", memtest=False)
    assert frames[0].shape == (400, 600, 3)
    assert (frames[0] != frames[-1]).any()


@needs_video
@pytest.mark.parametrize(("env_id", "camera_id"), [("Hopper-v5", 0), ("Reacher-v5", -1)])
def test_video_uses_the_tracking_camera_if_there_is_one(env_id, camera_id):
    env, camera_ids = gym.make(env_id), []
    env.render = lambda: camera_ids.append(env.unwrapped.mujoco_renderer.camera_id) or np.zeros((16, 16, 3), np.uint8)
    ppo_clip.write_video(env, "video.mp4", [None])
    assert camera_ids == [camera_id]


@needs_video
@pytest.mark.filterwarnings("ignore:.*render")
def test_video_that_cannot_work_is_refused_before_training(script):
    with pytest.raises(script.RunError, match="rgb_array"):
        train_small(script, lambda: gym.make("CartPole-v1"), capture_video=True)
    assert not list(Path().iterdir())


# ---- Standalone files ----

LINE_LIMITS = dict(zip(SCRIPTS, [550, 580, 600, 700, 660, 680], strict=True))
CUSTOM_MODULE = """
import gymnasium as gym
gym.register("Custom-v0", "gymnasium.envs.classic_control:PendulumEnv", max_episode_steps=10)
"""


def test_shared_definitions_are_identical():
    sources = defaultdict(list)
    for script in SCRIPTS:
        lines, nodes = read_source(script).splitlines(), ast.parse(read_source(script)).body
        args_validator = next(node for node in nodes if getattr(node, "name", None) == "Args").body[-1]
        for node in [*nodes, args_validator]:
            target = getattr(node, "target", None) or getattr(node, "targets", [None])[0]
            name = ast.unparse(target) if target else getattr(node, "name", None)
            if name not in (None, "Args", "update_policy", "train"):
                start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
                sources[name].append(tuple(lines[start - 1 : node.end_lineno]))
    assert len(sources["Agent"]) == len(sources["__post_init__"]) == len(sources["OPTIMIZERS"]) == 6
    assert [name for name, versions in sources.items() if len(set(versions)) > 1] == []


@parametrize_scripts(*SCRIPTS)
def test_size_limit(script):
    assert len(read_source(script).splitlines()) <= LINE_LIMITS[script]
    assert len(read_source(script).encode()) <= 53 * LINE_LIMITS[script]


def test_standalone_copy_trains_and_another_process_gets_the_same_actions(script):
    """The copy is in a subdirectory, and the environment's module is in the working directory."""
    Path("sub").mkdir()
    Path("custom_envs.py").write_text(CUSTOM_MODULE)
    flags = "--env-id custom_envs:Custom-v0 --total-timesteps 4000 --eval-episodes 2 --run-dir run"
    flags += " --num-workers 2" * (script is ppo_clip)
    environ = {name: value for name, value in ENVIRON.items() if name != "PYTHONPATH"}
    output = run_python_checked(shutil.copy(script.__file__, "sub"), *flags.split(), env=environ).stdout
    env = gym.make("Pendulum-v1", max_episode_steps=10)
    agent = script.load("run", env)
    assert f"deterministic return: {np.mean(script.evaluate(agent, env, 2, seed=1)):.1f}" in output
    expected_agent = script.train(script.Args(total_timesteps=4000), lambda: gym.make(env.spec))
    assert script.evaluate(agent, env, 2) == script.evaluate(expected_agent, env, 2)


def test_import_has_no_side_effects():
    state = "torch.get_num_threads(), torch.initial_seed(), dict(os.environ), sys.path[:], signal.getsignal(2)"
    libraries, scripts = "os, signal, sys, gymnasium, torch.utils.tensorboard", ", ".join(x.__name__ for x in SCRIPTS)
    result = run_python_checked(
        "-c", f"import {libraries}; before = {state}; import {scripts}; assert before == ({state})"
    )
    assert (result.stdout, result.stderr, list(Path().iterdir())) == ("", "", [])


@parametrize_scripts(*SCRIPTS)
def test_inline_metadata_matches_the_project(script):
    block = re.match(r"(?s)# /// script\n(.*?)# ///", read_source(script))[1]
    inline, project = tomllib.loads(re.sub(r"(?m)^# ", "", block)), tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert inline["requires-python"] == project["project"]["requires-python"]
    unused = {
        package for package, name in {"loky": "loky", "pytorch-optimizer": "SOAP"}.items() if name not in vars(script)
    }
    assert inline["dependencies"] == [x for x in project["project"]["dependencies"] if x not in unused]


# ---- Docs ----

PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def get_flags(script):
    annotations = {name.replace("_", "-"): annotation for name, annotation in script.Args.__annotations__.items()}
    return {"--help", *(f"--{x}" for x in annotations), *(f"--no-{x}" for x in annotations if annotations[x] is bool)}


@parametrize_scripts(*SCRIPTS)
def test_documented_commands_parse(script):
    commands = re.findall(rf"python {script.__name__}\.py ([^`\n]*)", "\n".join([script.__doc__, *PAGES.values()]))
    assert commands
    for flags in commands:
        assert isinstance(tyro.cli(script.Args, args=shlex.split(flags, comments=True)), script.Args)


@parametrize_scripts(*SCRIPTS)
def test_algorithm_page_names_existing_flags_and_functions(script):
    text = PAGES[ROOT / "docs" / f"{script.__name__}.md"]
    assert set(re.findall(r"--[a-z][a-z-]+", text + script.__doc__)) <= get_flags(script)
    assert "--no-gamma" not in get_flags(script)
    functions = re.findall(r"`([a-z_]+)`", text.split("| Equation | Function |")[1].split("\n\n")[0])
    assert "collect_rollout" in functions
    assert [name for name in functions if f"def {name}(" not in read_source(script)] == []


def test_flags_in_the_manual_exist():
    text = PAGES[ROOT / "docs" / "usage.md"].split("## Coming from CleanRL")[0]
    flags = set(re.findall(r"`(--[a-z-]+)", text)) - {"--node-rank"}  # torchrun's flag
    assert {"--resume"} <= flags <= set().union(*map(get_flags, SCRIPTS))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_python_snippets_run(capsys):
    """The ONNX snippet is excluded, because onnxruntime has no build for Python 3.15."""
    snippets = [code for text in PAGES.values() for code in find_code_blocks(text, "python") if "onnx" not in code]
    exec("\n".join(snippets), {})
    assert capsys.readouterr().out.count("deterministic return") == 4
