"""NEATBird's benchmark. Timings depend on the machine, so compare figures from one run only.

    python .ci/bench.py speed [OLD]   each command's time and peak memory, and then `jobs`
    python .ci/bench.py jobs          the library's functions, at two sizes each
    python .ci/bench.py race          the time to reach neat-python's score, and the speedup
    python .ci/bench.py study [ROW]   the ablation study; regenerates assets/study.svg
    python .ci/bench.py nodes         the shipped genome's score with each hidden node ablated
    python .ci/bench.py article       the article's four runs, under its recipe, five seeds each

OLD is the directory of another checkout, whose commands are timed alternately with ours. A ROW is
the name of a row of the study, or any settings, such as "clusters=1 updates=240". `race` requires
neat-python, which is the [bench] extra. Set JAX_PLATFORMS to select the device. With --tiny, each
benchmark runs a minimal workload, as a smoke test.
"""

import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
os.environ.setdefault("JAX_PLATFORMS", "cpu")  # as the commands do

import jax
import numpy as np

import ga_baseline as ga
import game
import neatbird as nb

ROOT = Path(__file__).resolve().parent.parent
ARTICLE = game.COURSES["article"]
TINY = "--tiny" in sys.argv
SEEDS = range(201, 203 if TINY else 211)  # training seeds, on which no setting was tuned
GENERATION_COUNT = 2 if TINY else nb.Config.generations


class Agent(NamedTuple):
    policy: game.Policy
    params: Any


def make_agent(genome: nb.Genome) -> Agent:
    return Agent(nb.policy, genome.network)


def evaluate_agent(agent: Agent) -> dict[str, float]:
    """Return summary statistics on the extended test set."""
    return game.summarise(game.evaluate(agent.policy, agent.params, seeds=game.EXTENDED_TEST_SEEDS))


def print_row(*cells: object) -> None:
    """Print `cells` as a row of a Markdown table."""
    line = "|"
    for cell in cells:
        text = f"{cell:.1f}" if isinstance(cell, float) else str(cell)
        line += f" {text} |"
    print(line, flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def format_range(values: Sequence[float]) -> str:
    return f"{min(values):.1f} to {max(values):.1f}"


# ── Speed ─────────────────────────────────────────────────────────────────────────────────────────

COMMANDS = [  # each at its default size, and then at ten times that in one dimension
    "neatbird.py --generations 1 --out RUN",
    "neatbird.py --out RUN",
    "neatbird.py --population 1000 --out RUN",
    "neatbird.py --recipe neat --out RUN",
    "neatbird.py --recipe neat --population 1000 --out RUN",
    "neatbird.py --recipe article --out RUN",
    "neatbird.py --recipe article --population 1000 --out RUN",
    "ga_baseline.py --out RUN",
    "ga_baseline.py --generations 2000 --out RUN",
    "neatbird.py evaluate",
    "neatbird.py evaluate --seed-stop 1000999",
    "neatbird.py replay --gif RUN.gif",
    "neatbird.py replay --course classic --max-frames 50000 --gif RUN.gif",
    "neatbird.py draw --output RUN.svg",
    # The README's other stages.
    "neatbird.py --recipe article --eval-seeds 0 --pg-seed 0 --max-frames 3000 --out RUN",
    "neatbird.py --recipe article --set level_count=64 --out RUN",
    "neatbird.py --set candidates=0 --out RUN",
]


def measure_command(command: str, checkout: Path) -> tuple[float, int]:
    """Return the wall time in seconds and the peak memory in MB of `command`, run in `checkout`."""
    with tempfile.TemporaryDirectory() as output_directory:
        args = [arg.replace("RUN", f"{output_directory}/run") for arg in command.split()]
        start_time = time.perf_counter()
        process = subprocess.Popen([sys.executable, *args], cwd=checkout, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status and checkout == ROOT:
        exit_code = os.waitstatus_to_exitcode(status)
        sys.exit(f"command {command!r} exited with code {exit_code}; expected 0")
    if status:  # an older checkout may lack a flag
        return math.nan, 0
    seconds = time.perf_counter() - start_time
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return seconds, usage.ru_maxrss * bytes_per_unit // 2**20


def measure_seconds(job: Callable[[], object]) -> float:
    """Return the median time of three calls to `job`, after a warm-up call that compiles it."""
    job()
    return median(timeit.repeat(job, number=1, repeat=3))


def print_job(name: str, job: Callable[[], object], step_count: int = 0) -> None:
    seconds = measure_seconds(job)
    throughput = step_count / seconds / 1e6 if step_count else ""
    print_row(name, 1000 * seconds, throughput)


def benchmark_step(env_count: int) -> None:
    """Call `step` from Python on every frame, as someone's own training loop might."""
    levels = jax.device_put(game.make_levels(ARTICLE, range(env_count), 1000))
    step = jax.jit(jax.vmap(game.step))
    _, initial_state = jax.vmap(game.reset)(levels)
    action = jax.device_put(np.zeros(env_count, bool))

    def run_frames() -> None:
        state = initial_state
        for _ in range(1000):
            _, state, _, _ = step(levels, state, action)
        jax.block_until_ready(state)

    print_job(f"1,000 calls of `step` on {env_count:,} levels", run_frames, 1000 * env_count)


def benchmark_evaluate(level_count: int) -> None:
    network = nb.load_genome("shipped").network
    job = partial(game.evaluate, nb.policy, network, seeds=range(level_count))
    print_job(f"`evaluate` on {level_count:,} levels, with its compilation", job)


def benchmark_population(population_size: int) -> None:
    champion = nb.load_genome("shipped")
    config = nb.Config()
    rng = np.random.default_rng(0)
    genomes = []
    for _ in range(population_size):
        genomes.append(nb.perturb_weights(champion, config.perturb_sigma, rng))

    def count_frames(network: nb.Network, levels: game.Level) -> game.Array:
        return game.run_episodes(nb.policy, network, levels).frame.sum()  # until each death

    run_population = game.compile_for_population(count_frames, population_size, nb.CHUNK_SIZE)
    levels = game.make_levels(ARTICLE, range(64), 1000)
    job = partial(run_population, nb.stack_networks(genomes, config), levels)
    print_job(f"{population_size:,} genomes x 64 levels x 1,000 frames", job, int(job().sum()))


def benchmark_generation(learners: int) -> None:
    """Start from the shipped genome, so that networks and episodes have their final sizes."""
    runs = nb.evolve(nb.Config(learners=learners), nb.load_genome("shipped"))
    print_job(f"a generation with learners={learners}", partial(next, runs))


JOBS: dict[Callable[[int], None], list[int]] = {  # function -> sizes
    benchmark_step: [64, 640],
    benchmark_evaluate: [100, 1000],
    benchmark_population: [1000, 10_000],
    benchmark_generation: [1, 100],
}


def benchmark_jobs() -> None:
    device = jax.devices()[0].device_kind
    print_header(f"on {device}, with {os.cpu_count()} cores", "ms", "M steps per second")
    for run_job, sizes in JOBS.items():
        for size in [1] if TINY else sizes:
            run_job(size)


def benchmark_speed(*other_checkouts: str) -> None:
    checkouts = [ROOT] + [Path(checkout) for checkout in other_checkouts]
    columns = ["seconds", "MB"] * len(checkouts)
    print_header("command", *columns)
    # The commands run first, as a child process never reports less peak memory than its parent.
    for command in COMMANDS[:1] if TINY else COMMANDS:
        measurements: list[float] = []
        for checkout in checkouts:
            measurements += measure_command(command, checkout)
        print_row(f"`{command}`", *measurements)
    benchmark_jobs()


# ── Comparison with neat-python ───────────────────────────────────────────────────────────────────


class TimedScore(NamedTuple):
    seconds: float  # from the trainer's launch until it has a champion
    score: float  # that champion's mean on the extended test set


def measure_neat_python(seed: int, generation_count: int) -> TimedScore:
    command = [sys.executable, str(ROOT / ".ci" / "peer.py"), str(seed), str(generation_count)]
    seeds = json.dumps(list(game.EXTENDED_TEST_SEEDS))
    start_time = time.time()
    process = subprocess.run(command, input=seeds, stdout=subprocess.PIPE, text=True, check=True)
    output = json.loads(process.stdout)
    scores = [score for score, _ in output["results"]]
    return TimedScore(output["finish_time"] - start_time, mean(scores))


def measure_neatbird(seed: int) -> list[TimedScore]:
    """Return the time and score of each new champion that `python neatbird.py` saves."""
    with tempfile.TemporaryDirectory() as output_directory:
        flags = ["--generations", "8", "--seed", str(seed), "--out", output_directory]
        command = [sys.executable, "neatbird.py", *flags]
        seconds = []  # from the launch to each generation's log line
        start_time = time.time()
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or []:
                if line.startswith("gen "):
                    seconds.append(time.time() - start_time)
        timed_scores = []
        for path in Path(output_directory).glob("champions/gen-*.json"):
            generation = int(path.stem.removeprefix("gen-"))
            score = evaluate_agent(make_agent(nb.load_genome(path)))["mean"]
            timed_scores.append(TimedScore(seconds[generation - 1], score))
    return timed_scores


def find_time_to_score(target_score: float, timed_scores: list[TimedScore]) -> float:
    times = [seconds for seconds, score in timed_scores if score >= target_score]
    return min(times, default=math.inf)


def compare_with_neat_python() -> None:
    """Run the trainers alternately, and time each NEATBird run to neat-python's median score."""
    generation_counts = [2] if TINY else [50, 200]
    neatbird_runs = []
    peer_runs: dict[int, list[TimedScore]] = {count: [] for count in generation_counts}
    for seed in SEEDS[:1] if TINY else SEEDS:
        neatbird_runs.append(measure_neatbird(seed))
        for generation_count in generation_counts:
            peer_runs[generation_count].append(measure_neat_python(seed, generation_count))
    print_header("its generations", "its score", "range", "its seconds", "our seconds", "speedup")
    for generation_count, runs in peer_runs.items():
        scores = [run.score for run in runs]
        target = median(scores)
        peer_seconds = median(run.seconds for run in runs)
        seconds = median(find_time_to_score(target, run) for run in neatbird_runs)
        speedup = peer_seconds / seconds
        print_row(generation_count, target, format_range(scores), peer_seconds, seconds, speedup)


# ── Ablation study ────────────────────────────────────────────────────────────────────────────────
#
# Each variant is a function from a training seed to the champion after every generation.


def build_config(seed: int, settings: str, recipe: str = "") -> nb.Config:
    overrides = nb.RECIPES.get(recipe, {}) | dict(map(nb.parse_assignment, settings.split()))
    return replace(nb.Config(seed=seed, generations=GENERATION_COUNT), **overrides)


def collect_champions(runs: Iterable[nb.Run]) -> list[Agent]:
    return [make_agent(run.champion.genome) for run in runs]


def train_neatbird(settings: str, seed: int, recipe: str = "") -> list[Agent]:
    return collect_champions(nb.evolve(build_config(seed, settings, recipe)))


def train_separate_learners(seed: int) -> list[Agent]:
    """Run the default first generation, then train its five elites without reproduction.
    The episodes that would have evaluated 95 offspring are spent on extra updates."""
    config = build_config(seed, "")
    first_run = next(nb.evolve(config))
    saved_episodes = (config.population - 5) * config.drill_count
    episodes_per_update = 5 * config.batch_size * nb.GROUP_SIZE
    extra_updates_per_optimization = math.ceil(saved_episodes / episodes_per_update / 2)
    updates = config.updates + 2 * extra_updates_per_optimization
    elites_only = replace(config, population=5, extinction_chance=0, updates=updates)
    return collect_champions([first_run, *nb.evolve(replace(first_run, config=elites_only))])


def train_ga_baseline(seed: int) -> list[Agent]:
    policy = ga.Policy(ARTICLE)
    generations = islice(ga.evolve_population(ARTICLE, seed), 2 if TINY else ga.GENERATION_COUNT)
    return [Agent(policy, generation.champion) for generation in generations]


ARTICLE_RUNS = [  # each is --recipe article with these settings
    "course=raw eval_seeds=[9000,9001,9002]",
    "course=raw eval_seeds=0 pg_seed=0",
    "course=raw eval_seeds=0 pg_seed=0 max_frames=3000",
    "eval_seeds=0 pg_seed=0 max_frames=3000",
]
VARIANTS: dict[str, Callable[[int], list[Agent]]] = {
    "NEAT alone": partial(train_neatbird, "", recipe="neat"),
    "the article's run 4": partial(train_neatbird, ARTICLE_RUNS[3], recipe="article"),
    "on many levels": partial(train_neatbird, "level_count=64", recipe="article"),
    "on segments": partial(train_neatbird, "candidates=0"),
    "default": partial(train_neatbird, ""),
    "separate learners": train_separate_learners,
    "no gradient steps": partial(train_neatbird, "learning_rate=0 head_start=0 perturb_sigma=0.5"),
    "no hidden nodes": partial(train_neatbird, "max_hidden=0"),
    "GA": train_ga_baseline,
}
PERCENTAGES = (2, 4, 8, 16, 30, 50, 75, 100)  # of a run's generations: the plot's x values


def compute_learning_curve(name: str, seed: int) -> list[float]:
    """Return the champion's score at PERCENTAGES. A `name` not in VARIANTS is read as settings."""
    train_variant = VARIANTS.get(name, partial(train_neatbird, name))
    champions = train_variant(seed)
    scores = []
    for percentage in PERCENTAGES:
        generation = max(1, round(percentage * len(champions) / 100))
        scores.append(evaluate_agent(champions[generation - 1])["mean"])
    return scores


def run_ablation_study(*names: str) -> None:
    """Report scores only: the runs share the cores, so their timings are not comparable."""
    print_header("variant", "seeds", "mean", "standard error", "range")
    all_scores = {}
    with multiprocessing.get_context("spawn").Pool() as pool:
        for name in names or VARIANTS:
            compute_curve = partial(compute_learning_curve, name)
            scores = np.array(pool.map(compute_curve, SEEDS, chunksize=1))  # [seeds, percentages]
            final_scores = scores[:, -1].tolist()
            error = stdev(final_scores) / math.sqrt(len(final_scores))
            print_row(name, len(scores), mean(final_scores), error, format_range(final_scores))
            all_scores[name] = scores
    svg = render_study(all_scores)
    if not names and not TINY:
        game.write_file(game.ASSETS / "study.svg", svg)


def render_study(all_scores: dict[str, np.ndarray]) -> str:
    """Plot each variant's mean score, with a bar for the range of its final scores."""
    names = sorted(all_scores, key=lambda name: all_scores[name][:, -1].mean(), reverse=True)
    curves = {name: all_scores[name].mean(axis=0) for name in names[: len(game.CHART_COLORS)]}
    top, height = 40, 305
    elements = list(game.generate_chart_elements("pipes", PERCENTAGES, curves, top, height))
    max_tick = game.compute_axis_ticks(np.max(list(curves.values())))[-1]
    for index, name in enumerate(curves):
        y = top + height * (1 - all_scores[name][:, -1] / max_tick)  # [seeds]
        x = 570 - 6 * index  # offset from the plot's right edge, so that bars do not overlap
        commands = f"M {x} {y.min():.1f} V {y.max():.1f}"
        elements.append(game.format_svg_path(commands, game.CHART_COLORS[index], width=3.5))
    elements.append(game.format_svg_text(310, 390, "% of the run"))
    return game.format_svg(800, 405, elements)


# ── Node ablation, and replication of the article ─────────────────────────────────────────────────


def ablate_nodes() -> None:
    """Score the shipped genome without each hidden node, which equals setting its output to 0."""
    champion = nb.load_genome("shipped")
    full_score = evaluate_agent(make_agent(champion))["mean"]
    print_header("ablated node", "score", "decrease")
    print_row("none", full_score, 0.0)
    for node in champion.hidden:
        ablated = nb.remove_node(champion, node)
        score = evaluate_agent(make_agent(ablated))["mean"]
        print_row(nb.format_node_name(node), score, full_score - score)


class Replication(NamedTuple):
    """The results of one of ARTICLE_RUNS with one training seed."""

    selection_score: float  # on the selection levels
    rollback_count: float  # mean number of learners rolled back per generation
    level_0_score: int  # in an episode of 5,000 frames
    test_score: float  # on the extended test set


def replicate_run(settings: str, seed: int) -> Replication:
    *_, run = nb.evolve(build_config(seed, settings, recipe="article"))
    agent = make_agent(run.champion.genome)
    (result,) = game.evaluate(agent.policy, agent.params, run.config.course, seeds=[0])
    rollback_count = mean(row.reverted for row in run.history)
    test_score = evaluate_agent(agent)["mean"]
    return Replication(run.champion.score, rollback_count, result.pipes_cleared, test_score)


def replicate_article() -> None:
    """Print a row for each of ARTICLE_RUNS, in which each cell has one value per seed."""
    print_header("settings", "selection score", "rollbacks", "level 0, 5,000 frames", "test score")
    with multiprocessing.get_context("spawn").Pool() as pool:
        for settings in ARTICLE_RUNS[:1] if TINY else ARTICLE_RUNS:
            replications = pool.map(partial(replicate_run, settings), SEEDS[:5], chunksize=1)
            cells = []
            for values in zip(*replications, strict=True):
                cells.append(" ".join(f"{value:.3g}" for value in values))
            print_row(f"`{settings}`", *cells)


BENCHMARKS: dict[str, Callable[..., None]] = {
    "speed": benchmark_speed,
    "jobs": benchmark_jobs,
    "race": compare_with_neat_python,
    "study": run_ablation_study,
    "nodes": ablate_nodes,
    "article": replicate_article,
}


def main() -> None:
    args = [arg for arg in sys.argv[1:] if arg != "--tiny"]
    has_flags = any(arg.startswith("-") for arg in args)
    if not args or args[0] not in BENCHMARKS or has_flags:
        sys.exit(__doc__)
    run_benchmark = BENCHMARKS[args[0]]
    run_benchmark(*args[1:])


if __name__ == "__main__":
    main()
