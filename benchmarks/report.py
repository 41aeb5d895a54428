"""Write the tables and figures in docs/ from results of the current code: python -m benchmarks.report."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from statistics import median
from typing import Any

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

from benchmarks import race, run, speed, variance
from benchmarks.run import FRACTIONS, ROOT, Result, interpolate_curve
from ppo_clip import Args

Table = tuple[list[str], list[list[str]]]  # header and rows
Curves = dict[str, list[Result]]  # the runs of each label
plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False})


def format_mean_and_range(values: Iterable[float], spec: str = ",.0f", average: Callable = np.mean) -> str:
    values = list(values)
    return f"{average(values):{spec}}" + f" ({min(values):{spec}} to {max(values):{spec}})" * (len(values) > 1)


def format_field(results: list[Result], field: str = "training_return", spec: str = ",.0f") -> str:
    return format_mean_and_range((result[field] for result in results), spec)


def write_table(page: str, name: str, table: Table) -> None:
    """Replace the text between <!-- name --> and <!-- end --> in a page."""
    (header, rows), path = table, ROOT / "docs" / page
    text = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
    before, marker, rest = path.read_text("utf-8").partition(f"<!-- {name} -->\n")
    path.write_text(before + marker + text + rest[rest.index("<!-- end -->") :], "utf-8")


def create_axes(count: int = 1) -> Any:
    """Use three panels per row, so that the text stays readable at a page's width."""
    row_count = math.ceil(count / 3)
    figure = plt.figure(figsize=(7.5, 3.8) if count == 1 else (11, 3 * row_count), layout="constrained")
    return [figure.add_subplot(row_count, min(count, 3), index + 1) for index in range(count)]


def save_figure(name: str) -> None:
    figure = plt.gcf()
    lines = {label: line for x in figure.axes for line, label in zip(*x.get_legend_handles_labels(), strict=True)}
    if len(lines) > 1:
        figure.legend(lines.values(), lines.keys(), loc="outside right center")
    figure.savefig(ROOT / "docs" / "images" / f"{name}.png", dpi=100)
    plt.close(figure)


def draw_curves(name: str, panels: dict[str, Curves]) -> None:
    """Draw the mean and range over seeds of each training return, with one panel per title."""
    for axis, (title, curves) in zip(create_axes(len(panels)), panels.items(), strict=True):
        for label, results in curves.items():
            returns = np.array([interpolate_curve(result) for result in results])
            steps = FRACTIONS * np.mean([result["steps"] for result in results]) / 1000
            (line,) = axis.plot(steps, returns.mean(0), label=label)
            axis.fill_between(steps, returns.min(0), returns.max(0), color=line.get_color(), alpha=0.15, linewidth=0)
        axis.set(title=title, xlabel="thousand steps", ylabel="training return")
    save_figure(name)


def find_grid_results(name: str) -> dict[str, Curves]:
    tasks: dict[str, Curves] = defaultdict(dict)
    for (task, label), jobs in run.GRIDS[name].items():
        tasks[task][label] = run.find_results(jobs)
    return tasks


def format_scores(grid: dict[tuple[str, str], list[run.Job]]) -> Table:
    rows = []
    for (task, label), jobs in grid.items():
        results = run.find_results(jobs)
        rows.append([task, label, format_field(results), format_field(results, "deterministic_return")])
    return ["Task", "Run", "Training return", "Deterministic return"], rows


def report_scores(script: str) -> Table:
    """Report the tasks whose seeds all have a result for the current code. Raise KeyError if there is none."""
    grid = {key: jobs for key, jobs in run.SCORES.items() if key[1] == script and not run.find_missing_jobs(jobs)}
    if not grid:
        raise KeyError(script)
    draw_curves(script, {task: {script: run.find_results(jobs)} for (task, _), jobs in grid.items()})
    return format_scores(grid)


def report_ablation() -> Table:
    tasks = find_grid_results("ablation")
    seconds = {name: sum(x["seconds"] for task in tasks.values() for x in task[name]) for name in run.ABLATIONS}
    rows = [
        [name, *(format_field(task[name]) for task in tasks.values()), f"{seconds[name] / seconds['nothing']:.2f}x"]
        for name in run.ABLATIONS
    ]
    return ["Removed", *tasks, "Time"], rows


def report_comparison(name: str) -> Table:
    comparison, rows = run.compare_methods(name), []
    for method, (best, results) in comparison.items():
        job, flag, candidates = run.COMPARISONS[name][method]
        values = ", ".join(f"**{value}**" if value == best else str(value) for value in candidates)
        average_return = format_mean_and_range(map(run.compute_average_return, results))
        rows.append([method, f"`{job.script}.py {flag}` {values}", average_return, format_field(results)])
    draw_curves(name, {job.env_id: {method: results for method, (_, results) in comparison.items()}})
    return ["", "Candidates", "Average over the run", "Last tenth"], rows


def report_ant() -> Table:
    results = run.find_results(run.SCORES["Ant-v4", "trpo"])
    draw_curves("ant", {"TRPO on Ant-v4": {"trpo": results}})
    return ["Seconds on one core"], [[format_field(results, "seconds")]]


def measure_random_return(env_id: str, episode_count: int = 30) -> float:
    env, total_reward = gym.make(env_id), 0.0
    env.action_space.seed(0)
    for episode in range(episode_count):
        env.reset(seed=episode)
        done = False
        while not done:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total_reward, done = total_reward + float(reward), terminated or truncated
    return total_reward / episode_count


def report_objectives() -> Table:
    tasks, normalized_returns, rows = find_grid_results("objectives"), [], []
    for task, methods in tasks.items():
        returns = np.array([[x["training_return"] for x in results] for results in methods.values()])
        returns -= measure_random_return(task)
        normalized_returns.append(returns / returns.max())
    for index, (method, (*_, published)) in enumerate(run.OBJECTIVE_METHODS.items()):
        cells = [format_field(methods[method], spec=",.1f") for methods in tasks.values()]
        rows.append([method, *cells, f"{np.array(normalized_returns)[:, index].mean():.2f}", str(published)])
    draw_curves("objectives", tasks)
    return ["", *tasks, "Normalized", "Published"], rows


def report_variance() -> Table:
    seeds = {result["key"]: result for result in run.read_results("variance")}[variance.KEY]["variances"]
    axis, rows = create_axes()[0], []
    for name in seeds[0]:
        ratios = [variances[name] / variances["whole return"] for variances in seeds]
        axis.plot([name] * len(ratios), ratios, "oC0", alpha=0.5)
        rows.append([name, format_mean_and_range(ratios, ".2g")])
    axis.set(title="CartPole-v1, one point per seed", ylabel="relative variance", yscale="log", xmargin=0.15)
    save_figure("variance")
    return ["Weight", "Variance relative to the whole return's"], rows


def find_speed_results(part: str) -> Curves:
    """Return the trials of the latest run of this part. Raise KeyError if the current code has none."""
    key, trials = run.compute_scripts_key(speed.PARTS[part][0]), defaultdict(list)
    results = [x for x in run.read_results("speed") if (x["key"], x["part"]) == (key, part)]
    if not results:
        raise KeyError(part)
    for result in results:
        if result["start_time"] == results[-1]["start_time"]:
            trials[result["name"]].append(result)
    return trials


def find_median_rates(part: str) -> dict[str, float]:
    return {name: median(x["rate"] for x in results) for name, results in find_speed_results(part).items()}


def report_speed(part: str) -> Table:
    rows = [
        [name, format_mean_and_range((x["rate"] for x in results), average=median)]
        + [
            f"{median(x[field] for x in results):{spec}}" if field in results[0] else ""
            for field, spec in (("first_update_seconds", ".1f"), ("peak_mb", ",.0f"))
        ]
        for name, results in find_speed_results(part).items()
    ]
    return ["", "Steps per second", "Seconds to first update", "Peak MB"], rows


def report_tasks() -> Table:
    """Put each trial of the previous release in the same row as the current one."""
    (header, rows), suffix = report_speed("tasks"), f" at {speed.PREVIOUS_RELEASE}"
    cells = {name: row for name, *row in rows}
    rows = [
        [name, *(f"{x} ({old})" if old else x for x, old in zip(row, cells.get(name + suffix, [""] * 3), strict=True))]
        for name, row in cells.items()
        if not name.endswith(suffix)
    ]
    return header, rows


def report_regression() -> Table:
    rows = [[name, format_field(results, "rate", ".1f")] for name, results in find_speed_results("regression").items()]
    return ["", f"Percent of commit {speed.PREVIOUS_RELEASE}'s speed"], rows


def report_speed_ratios(part: str) -> Table:
    (scripts, peers, limit), rates = speed.PEER_COMPARISONS[part], find_median_rates(part)
    references = {
        "Against the peer's defaults": peers.keys() - speed.TUNED_PEERS,
        "Against the fastest tuned peer": peers.keys() & speed.TUNED_PEERS,
        f"Against {limit}": {limit},
    }
    best_rates = {title: max(rates[name] for name in names) for title, names in references.items() if names}
    rows = [[script, *(f"{rates[script] / rate:.2f}x" for rate in best_rates.values())] for script in scripts]
    return ["", *best_rates], rows


def report_race() -> Table:
    """The peer's steps are converted to seconds at its rate in the timed comparison."""
    peer, peer_curves = "Stable-Baselines3 PPO", race.read_curves()
    peer_seconds = FRACTIONS * Args.total_timesteps / find_median_rates("ppo")[peer]
    trials: dict[str, list] = {
        "ppo_clip": [(x["curve_seconds"], interpolate_curve(x)) for x in find_speed_results("ppo")["ppo_clip"]],
        peer: [(peer_seconds[: len(peer_curves[seed])], peer_curves[seed]) for seed in race.ARGUMENTS],
    }
    axis, times = create_axes()[0], defaultdict(list)
    for index, (name, curves) in enumerate(trials.items()):
        for seconds, returns in curves:
            axis.plot(seconds, returns, f"C{index}", label=name, linewidth=1)
            times[name].append(min(np.compress(np.array(returns) >= race.TARGET_RETURN, seconds), default=np.inf))
    axis.axhline(race.TARGET_RETURN, color="gray", linestyle=":")
    axis.set(title="Hopper-v4, one line per seed", xlabel="seconds", ylabel="training return")
    save_figure("race")
    rows = [
        [name, format_mean_and_range(x, average=median), f"{median(times[peer]) / median(x):.1f}x"]
        for name, x in times.items()
    ]
    return ["", f"Seconds to a return of {race.TARGET_RETURN:,}", "Speedup"], rows


REPORTS: dict[tuple[str, str], Callable[[], Table]] = {
    **{("results.md", script): partial(report_scores, script) for script in run.SCRIPTS},
    ("results.md", "held-out"): partial(format_scores, run.HELD_OUT),
    ("ppo_clip.md", "soap"): partial(format_scores, run.SOAP),
    ("results.md", "ablation"): report_ablation,
    ("results.md", "race"): report_race,
    **{("experiments.md", name): partial(report_comparison, name) for name in run.COMPARISONS},
    ("experiments.md", "ant"): report_ant,
    ("experiments.md", "variance"): report_variance,
    ("experiments.md", "objectives"): report_objectives,
    **{("speed.md", part): partial(report_speed, part) for part in (*speed.PEER_COMPARISONS, "scaling")},
    ("speed.md", "regression"): report_regression,
    ("speed.md", "tasks"): report_tasks,
    **{("speed.md", f"{part} ratios"): partial(report_speed_ratios, part) for part in speed.PEER_COMPARISONS},
}

if __name__ == "__main__":
    for (page, name), build_table in REPORTS.items():
        try:
            write_table(page, name, build_table())
        except KeyError:
            print(f"{page}, {name}: unchanged, because results for the current code are missing")
