"""Backprop NEAT: evolution searches for a network's topology, and REINFORCE trains its weights.

ga_baseline.py evolves the weights of a fixed topology. Here the topology evolves too, starting
with no hidden nodes (NEAT: Stanley and Miikkulainen, 2002), and the weights follow a gradient
instead of random search (Backprop NEAT: Ha, 2016). The outline follows the NEATBird article ("the
article"); the README lists the differences. "Ours" marks what this project adds.

    1. Settings    2. The generation loop, which is the whole algorithm

    Its data:          3. Genomes      4. Networks
    Its steps:         5. Mutation     6. Crossover     7. Reproduction    8. Evaluation
                       9. Speciation   10. REINFORCE    11. Rollback and ranking
    Our additions:     12. Segments    13. Candidate search

The remaining sections are speed, files, diagrams and the command line.

Glossary
    genome             a network encoded as nodes and genes: what evolution operates on
    gene               one weighted connection between two nodes (NEAT's "connection gene")
    innovation number  a gene's ID, the same in every genome that has that connection
    species            a group of similar genomes (the article's "cluster")
    fitness            a genome's mean return, with a small penalty for its size
    learner            a genome that REINFORCE trains in this generation
    optimization       a sequence of REINFORCE updates to one learner's weights
    elite              a species' best learner after training, and its most probable parent
    selection levels   the fixed levels on which elites are compared; by default we also train on
                       them, so only a score on the test set is unbiased
    hall of fame       the best elites so far on those levels; the first is the champion
    task               what genomes run on: whole levels, or our short *segments* of them
"""

import argparse
import contextlib
import glob
import graphlib
import itertools
import json
import math
import os
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.random import Generator

import game
from game import (
    LAST_TRAINING_SEED,
    Array,
    Numeric,
    UserError,
    parse_choice,
    parse_list,
    parse_number,
    parse_path,
)

# ── 1. Settings ───────────────────────────────────────────────────────────────────────────────────
#
# The hyperparameters, each with its default and range. Skip to section 2 on a first reading: each
# is explained where it is used. Minor parameters are constants, next to their code.


def define_setting[T](default: T, low: float, high: float, description: str) -> T:
    """Return a dataclass field. `low` and `high` are for validation, `description` for --help."""
    return field(default=default, metadata={"range": (low, high), "description": description})


@dataclass(frozen=True)
class Config:
    # The run.
    generations: int = define_setting(50, 1, game.MAX_GENERATIONS, "number of generations")
    seed: int = define_setting(0, 0, game.MAX_SEED, "random seed, which determines the run")
    population: int = define_setting(100, 2, 20_000, "genomes per generation")
    course: str = field(default="article", metadata={"description": "level generator"})
    # The default world scores its first pipe on frame 95, so a shorter level has no score.
    max_frames: int = define_setting(game.TEST_FRAMES, 95, game.MAX_FRAMES, "frames per level")
    # These two have the article's names, in which "pg" stands for policy gradient.
    eval_seeds: tuple[int, ...] = define_setting((), 0, LAST_TRAINING_SEED, "selection levels")
    pg_seed: int | None = define_setting(None, 0, LAST_TRAINING_SEED, "the only training level")

    # Evolution.
    max_hidden: int = define_setting(6, 0, 200, "hidden node limit; --genome may raise it")
    perturb_sigma: float = define_setting(0.005, 0, 100, "standard deviation of weight mutation")
    split_chance: float = define_setting(0.2, 0, 1, "probability that a child gains a node")
    connect_chance: float = define_setting(0.5, 0, 1, "probability that a child gains a gene")
    crossover_chance: float = define_setting(0.7, 0, 1, "probability that a child has two parents")
    clusters: int = define_setting(5, 1, 100, "number of species")
    extinction_chance: float = define_setting(
        0.5, 0, 1, "probability that the best species replaces the worst"
    )
    penalty: float = define_setting(0.001, 0, 10, "coefficient of the size penalty on fitness")

    # Episodes.
    episodes: str = field(
        default="drills", metadata={"description": '"drills" (segments) or "levels" (whole levels)'}
    )
    level_count: int = define_setting(512, 1, 8192, "number of selection levels")
    drill_count: int = define_setting(256, 1, 8192, "segments per evaluation of a genome")
    focus: float = define_setting(
        0.9, 0, 1, "probability that a mid-level segment is where an elite died"
    )
    alignment: float = define_setting(1.0, 0, 10, "reward for ending a segment on a whole pixel")

    # Training.
    learners: int = define_setting(1, 1, 20_000, "genomes trained per species")
    updates: int = define_setting(48, 0, 2000, "gradient steps per learner and generation")
    batch_size: int = define_setting(96, 1, 2048, "segments or levels per update")
    temperature: float = define_setting(0.35, 0.001, 100, "scale of the exploration noise")
    discount: float = define_setting(0.99, 0, 1, "discount factor per frame, on whole levels only")
    entropy: float = define_setting(0.0, 0, 10, "coefficient of the entropy bonus")
    learning_rate: float = define_setting(
        0.01, 0, 10, "constant term of the learning rate; by default, head_start dominates"
    )
    head_start: float = define_setting(
        0.7, 0, 10, "the learning rate is learning_rate + head_start / sqrt(generation)"
    )
    final_rate: float = define_setting(
        0.2, 0.001, 1, "ratio of an optimization's last learning rate to its first"
    )
    allowed_loss: float = define_setting(0.1, 0, 10_000, "largest fitness decrease not rolled back")
    candidates: int = define_setting(512, 0, 4096, "nodes per candidate search; 0 disables it")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():  # validate and convert each field (section 19)
            vars(self)[name] = parse_setting(name, value)  # `frozen` forbids only `self.name = ...`


# A recipe is a preset of settings, for `--recipe article` or `Config(**RECIPES["article"])`.
RECIPES: dict[str, dict[str, Any]] = {
    "article": {
        "episodes": "levels",
        "level_count": 3,
        "max_frames": 1000,
        "crossover_chance": 1,
        "penalty": 0.03,
        "learners": 20_000,  # the whole population
        "updates": 4,
        "batch_size": 1,
        "temperature": 1,
        "entropy": 0.01,
        # The article uses 0.01, but its RMSProp mean square grows so slowly from 0 (decay 0.999)
        # that its steps are about 30 times its learning rate. Ours are about the learning rate.
        "learning_rate": 0.3,
        "head_start": 0,
        "final_rate": 1,
        "allowed_loss": 0,
        "candidates": 0,
    },
    # Evolution alone: no gradient and no candidate search, so mutation must find the weights.
    "neat": {
        "updates": 0,
        "candidates": 0,
        "perturb_sigma": 0.5,
        "split_chance": 0.5,
        "penalty": 0,
        "focus": 0.97,
    },
}


# ── 2. The generation loop ────────────────────────────────────────────────────────────────────────


def evolve(start: "Config | Run", ancestor: "Genome | None" = None) -> "Iterator[Run]":
    """Yield the run after each generation. It starts from a Config, optionally with a saved genome
    as its `ancestor`, or continues a Run."""
    run = start_run(start, ancestor)  # section 16
    config = run.config
    task = compile_task(config)  # sections 8 and 15
    run = reevaluate_elites(run, task)  # a loaded run has elites, but not their `final_states`

    for generation in range(run.generation + 1, config.generations + 1):
        run = replace(run, generation=generation)  # a copy, with this field changed
        rng = np.random.default_rng([config.seed, generation])  # the same in a resumed run
        tracker = InnovationTracker(run.get_genomes())

        # 1. Reproduce, by selection, crossover and mutation (sections 5 to 7).
        genomes = reproduce(run, tracker, task, rng)

        # 2. Evaluate every genome on the same episodes (section 8).
        episodes = task.sample_evaluation_episodes(run, rng)
        population = evaluate_genomes(genomes, episodes, task)

        # 3. Speciate, and select the learners of each species (section 9).
        all_species = speciate(population, config.clusters, rng)
        learners = select_learners(all_species, task)

        # 4. Train the learners' weights with REINFORCE (section 10).
        trained_genomes = task.train_genomes(get_genomes(learners), run, tracker, rng)

        # 5. Roll back any training that made a learner worse on those episodes (section 11).
        trained = evaluate_genomes(trained_genomes, episodes, task)
        outcomes = roll_back_learners(learners, trained, config)

        # 6. Rank the species by their best learners, the elites (section 11).
        all_species = rank_species(all_species, outcomes, generation, task)
        hall_of_fame = update_hall_of_fame(run.hall_of_fame, all_species)

        run = record_generation(run, all_species, hall_of_fame, outcomes)  # section 16
        yield run


@dataclass(frozen=True, eq=False)
class Individual:
    """A genome and its evaluation. An elite's `fitness` is measured on the selection levels, and
    any other's on its generation's episodes. The two are never compared with each other."""

    genome: "Genome"
    fitness: float
    # The remaining fields are for elites only.
    score: float = 0.0  # mean pipes on the selection levels
    generation: int = 0  # in which it was evaluated
    final_states: Any = field(default=None, repr=False)  # an EnvState, [selection levels]


type Species = list[Individual]  # the best first


@dataclass(frozen=True, repr=False)  # the default `repr` would show every genome
class Run:
    """The state that one generation passes to the next."""

    config: Config
    generation: int = 0
    species: list[Species] = field(default_factory=list)  # the best first, each led by its elite
    hall_of_fame: list[Individual] = field(default_factory=list)  # the best first
    age: int = 0  # generations of earlier training, if the run started from a saved genome
    history: list["HistoryRow"] = field(default_factory=list)  # one row per generation

    @property
    def champion(self) -> Individual:
        return self.hall_of_fame[0]

    def get_genomes(self) -> list["Genome"]:
        """Return every genome in a species or in the hall of fame."""
        return get_genomes(itertools.chain(*self.species, self.hall_of_fame))


def get_genomes(individuals: Iterable[Individual]) -> list["Genome"]:
    return [individual.genome for individual in individuals]


def get_elites(all_species: list[Species]) -> list[Individual]:
    return [species[0] for species in all_species]


def sort_by_fitness(individuals: Iterable[Individual]) -> list[Individual]:
    return sorted(individuals, key=lambda individual: individual.fitness, reverse=True)


# ── 3. Genomes ────────────────────────────────────────────────────────────────────────────────────
#
# A genome is a directed graph, from the inputs and the bias (always 1) through any hidden nodes to
# the output (the logit). Every genetic operator preserves these invariants:
#
#   - no gene leads into an input or the bias;
#   - the enabled genes form no cycle, so the nodes can be computed in some order;
#   - a genome is immutable, so parents and the hall of fame can be shared safely.
#
# `replace(genome, genes=...)` returns a copy of a dataclass with the named fields changed, and
# `gene._replace(weight=...)` does the same for a NamedTuple.


class InputSpec(NamedTuple):
    name: str
    measure: Callable[[game.Observation], Numeric]  # computes one feature of an observation
    # The features are the article's: pixels divided by the screen height (800), the screen width
    # (600) or the top speed (16). Weights sensitive to 1/800 would take very many small updates to
    # learn, so we rescale: the network's input is (feature - offset) * scale. For `gap`, that maps
    # 150 px to -1, 200 px to 0 and 250 px to 1.
    offset: float
    scale: float


def measure_height(observation: game.Observation) -> Numeric:
    """Return the bird's height above the center of the gap, as a fraction of the screen height."""
    center = observation.top + observation.gap / 2
    return (center - observation.y) / 800


def measure_next_height(observation: game.Observation) -> Numeric:
    center = observation.next_top + observation.next_gap / 2
    return (center - observation.y) / 800


OBSERVATIONS = [  # the network's inputs; to add one, add a line
    InputSpec("height", measure_height, offset=0.0, scale=8.0),
    InputSpec("speed", lambda observation: observation.speed / 16, offset=0.0, scale=1.0),
    InputSpec("gap", lambda observation: observation.gap / 800, offset=0.25, scale=16.0),
    InputSpec("next_height", measure_next_height, offset=0.0, scale=3.0),
    InputSpec("distance", lambda observation: observation.distance / 600, offset=0.2, scale=5.0),
]

type Node = int | str  # a hidden node is an integer ID, and any other node is a name
BIAS = "bias"
OUTPUT = "flap"
INITIAL_SIGMA = 2  # the standard deviation of the first generation's weights


def is_hidden(node: Node) -> bool:
    return isinstance(node, int)


class Rescaling(NamedTuple):
    offset: float
    scale: float


def get_default_inputs() -> dict[str, Rescaling]:
    """Return a new genome's inputs. A loaded genome may have been trained with other rescalings."""
    return {spec.name: Rescaling(spec.offset, spec.scale) for spec in OBSERVATIONS}


def get_source_nodes() -> Sequence[Node]:
    """Return the nodes that have no incoming genes: the inputs, and then the bias."""
    return [spec.name for spec in OBSERVATIONS] + [BIAS]


class Gene(NamedTuple):
    src: Node  # the source node
    dst: Node  # the destination node
    weight: float
    enabled: bool = True


@dataclass(frozen=True, eq=False)
class Genome:
    hidden: dict[Any, str]  # node ID -> activation name
    genes: dict[int, Gene]  # innovation number -> gene
    inputs: dict[str, Rescaling] = field(default_factory=get_default_inputs)
    course: str = "article"  # the course on which it was trained

    @property
    def network(self) -> "Network":
        """This genome as arrays that JAX can evaluate (section 4)."""
        return build_network(self, hidden_capacity=len(self.hidden))

    def __repr__(self) -> str:  # shown by `print` and by notebooks
        return format_genome(self)


class InnovationTracker:
    """Allocates innovation numbers, so that a connection has the same number in every genome.

    That is NEAT's central idea: two different graphs are aligned by matching these numbers. Here
    two genomes each gain a gene from the bias to the output, and it is number 1 in both:

    >>> tracker = InnovationTracker(genomes=[])
    >>> empty = Genome(hidden={}, genes={})
    >>> first = add_genes(empty, [Gene("gap", OUTPUT, 0.3), Gene(BIAS, OUTPUT, 0.5)], tracker)
    >>> second = add_genes(empty, [Gene(BIAS, OUTPUT, -2.0), Gene("speed", OUTPUT, 0.1)], tracker)
    >>> list(first.genes), list(second.genes)
    ([0, 1], [1, 2])

    Each generation starts from the numbers in its current `genomes`, and discards the rest.
    """

    def __init__(self, genomes: Sequence[Genome]) -> None:
        self.innovation_numbers: dict[tuple[Node, Node], int] = {}  # by (src, dst)
        self.split_node_ids: dict[tuple[Node, Node, str], int] = {}  # by (src, dst, activation)
        self.last_node_id = len(get_source_nodes())  # 0 to 6 are the inputs, bias and output
        for genome in genomes:
            self.last_node_id = max([self.last_node_id, *genome.hidden])
            for innovation, gene in genome.genes.items():
                self.innovation_numbers[gene.src, gene.dst] = innovation
        self.last_innovation_number = max(self.innovation_numbers.values(), default=-1)

    def get_innovation_number(self, src: Node, dst: Node) -> int:
        """Return the innovation number of src -> dst, allocating one if the connection is new."""
        if (src, dst) not in self.innovation_numbers:
            self.last_innovation_number += 1
            self.innovation_numbers[src, dst] = self.last_innovation_number
        return self.innovation_numbers[src, dst]

    def allocate_node_id(self) -> int:
        self.last_node_id += 1
        return self.last_node_id

    def get_split_node_id(self, gene: Gene, activation: str) -> int:
        """Return the ID of the node that splits `gene` (section 5), shared within a generation."""
        split = (gene.src, gene.dst, activation)
        if split not in self.split_node_ids:
            self.split_node_ids[split] = self.allocate_node_id()
        return self.split_node_ids[split]


def add_node(genome: Genome, node: int, activation: str) -> Genome:
    return replace(genome, hidden=genome.hidden | {node: activation})  # `|` merges two dicts


def add_genes(genome: Genome, new_genes: list[Gene], tracker: InnovationTracker) -> Genome:
    """Return a copy with `new_genes`. Each replaces any gene that has the same `src` and `dst`."""
    genes = dict(genome.genes)
    for gene in new_genes:
        innovation = tracker.get_innovation_number(gene.src, gene.dst)
        genes[innovation] = gene
    return replace(genome, genes=genes)


def map_weights(genome: Genome, compute_weight: Callable[[Gene], float]) -> Genome:
    """Return a copy in which each gene has the weight `compute_weight(gene)`."""
    genes = {}
    for innovation, gene in genome.genes.items():
        genes[innovation] = Gene(gene.src, gene.dst, compute_weight(gene), gene.enabled)
    return replace(genome, genes=genes)


def make_minimal_genome(course: str, tracker: InnovationTracker, rng: Generator) -> Genome:
    """Connect the inputs and the bias directly to the output. All other structure must evolve."""
    empty = Genome(hidden={}, genes={}, course=course)
    genes = [Gene(src, OUTPUT, rng.normal(0, INITIAL_SIGMA)) for src in get_source_nodes()]
    return add_genes(empty, genes, tracker)


def find_upstream_nodes(genes: Iterable[Gene], node: Node) -> set[Node]:
    """Return `node` and every node that it depends on, by following enabled genes backward."""
    sources = defaultdict(list)  # node -> the sources of its incoming genes
    for gene in genes:
        if gene.enabled:
            sources[gene.dst].append(gene.src)
    visited = {node}
    stack = [node]
    while stack:
        for src in sources[stack.pop()]:
            if src not in visited:
                visited.add(src)
                stack.append(src)
    return visited


def is_cyclic_connection(genes: Iterable[Gene], src: Node, dst: Node) -> bool:
    """Return whether src -> dst would create a cycle, as it does if `src` depends on `dst`."""
    if not is_hidden(src):  # an input or the bias has no dependencies
        return False
    return dst in find_upstream_nodes(genes, src)


def get_enabled_genes(genome: Genome) -> list[Gene]:
    return [gene for gene in genome.genes.values() if gene.enabled]


def get_active_genes(genome: Genome) -> dict[int, Gene]:
    """Return the genes that affect the output, sorted by innovation number."""
    required_nodes = find_upstream_nodes(genome.genes.values(), OUTPUT)
    active_genes = {}
    for innovation, gene in sorted(genome.genes.items()):
        if gene.enabled and gene.dst in required_nodes:
            active_genes[innovation] = gene
    return active_genes


# ── 4. Networks ───────────────────────────────────────────────────────────────────────────────────
#
# A network is the function that a genome encodes. Its *forward pass* computes each node from its
# sources, so it visits them in *topological order*, in which each node follows all of its sources.

# A hidden node applies one of these to the sum of weight * source over its incoming genes. To add
# one, add a line that maps floats to floats, and name it in CANDIDATE_ACTIVATIONS (section 13) too:
# by default nearly every node that survives comes from that search, and not from mutation.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "add": lambda x: x,  # the identity
    "multiply": lambda x: x,  # a special case: its argument is the terms' product, not their sum
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "relu": lambda x: jnp.maximum(x, 0),
    "gaussian": lambda x: jnp.exp(-x * x),
    "sin": lambda x: approximate_sine(x),  # a faster `jnp.sin`
    "abs": jnp.abs,
    "square": jnp.square,
}


def sort_nodes_topologically(genes: Iterable[Gene]) -> list[Node]:
    """Return the hidden nodes of `genes` and the output, each after all of its sources."""
    sorter: graphlib.TopologicalSorter[Node] = graphlib.TopologicalSorter()
    sorter.add(OUTPUT)  # even if it has no incoming gene
    for gene in genes:
        sorter.add(gene.dst, gene.src)  # dst must follow src
    return [node for node in sorter.static_order() if is_hidden(node) or node == OUTPUT]


def compute_node_values(genome: Genome, observation: game.Observation) -> dict[Node, float]:
    """The forward pass: return each node's value for one observation. OUTPUT's is the logit."""
    values: dict[Node, float] = {BIAS: 1.0}
    for spec in OBSERVATIONS:
        offset, scale = genome.inputs[spec.name]
        values[spec.name] = float((spec.measure(observation) - offset) * scale)

    genes = get_enabled_genes(genome)
    incoming_genes = defaultdict(list)
    for gene in genes:
        incoming_genes[gene.dst].append(gene)

    for node in sort_nodes_topologically(genes):
        terms = [gene.weight * values[gene.src] for gene in incoming_genes[node]]
        activation = genome.hidden.get(node, "add")  # the output is a plain sum
        preactivation = math.prod(terms) if activation == "multiply" else sum(terms)
        values[node] = float(ACTIVATIONS[activation](jnp.float32(preactivation)))
    return values


# JAX could compile that function, but each genome is a different graph and would need its own
# compilation. So we represent graphs as *data*: a weight matrix with a row for each destination
# node and a column for each source node, both in topological order. Padded to one shape, all
# genomes then share one compiled program, and `jax.vmap` can run them together.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Network:
    """A genome as arrays. For a population, each array has a leading [genomes] axis."""

    weights: Array  # [rows, columns]
    connection_mask: Array  # [rows, columns]: True where there is a gene
    activation_mask: Array  # [rows, activations]: True for each hidden node's activation
    offset: Array  # [inputs]
    scale: Array  # [inputs]
    course: str = jax.tree.static()  # the default for `game.evaluate`


def policy(network: Network, observation: game.Observation, unroll: bool = True) -> Array:
    """Return the logit for one observation, or the logits for an Observation of arrays."""
    inputs = compute_inputs(network, observation)
    # This is `compute_node_values` on the matrix. `unroll` affects only its speed (section 14).
    logits = activate_network(network, inputs, unroll)
    return logits.reshape(jnp.shape(observation.y))


policy.is_vectorized = True  # type: ignore[attr-defined]  # see `game.compute_logits`


def compute_inputs(network: Network, observation: game.Observation) -> Array:
    """Return the rescaled features, [inputs, observations]."""
    features = jnp.stack([jnp.ravel(spec.measure(observation)) for spec in OBSERVATIONS])
    return (features - network.offset[:, None]) * network.scale[:, None]


def build_network(genome: Genome, hidden_capacity: int) -> Network:
    """Return `genome` as a Network, padded to `hidden_capacity` hidden rows.

    This is the matrix of h7 = tanh(2 height), flap = 3 h7 - 1. Its rows are h7 and flap. Its
    columns are height, the other inputs (mostly elided here), the bias, h7 and flap.

    >>> genes = {0: Gene("height", 7, 2.0), 1: Gene(7, OUTPUT, 3.0), 2: Gene(BIAS, OUTPUT, -1.0)}
    >>> network = build_network(Genome({7: "tanh"}, genes), hidden_capacity=1)
    >>> print(network.weights)
    [[ 2.  0. ...  0.  0.  0.]
     [ 0.  0. ... -1.  3.  0.]]
    """
    genes = get_active_genes(genome).values()
    rows = assign_row_indices(genes, hidden_capacity)
    columns = assign_column_indices(rows)
    row_count = hidden_capacity + 1
    column_count = len(get_source_nodes()) + row_count

    weights = np.zeros((row_count, column_count), np.float32)
    connection_mask = np.zeros(weights.shape, bool)
    for gene in genes:
        index = (rows[gene.dst], columns[gene.src])
        weights[index] += gene.weight  # += because a file may connect two nodes twice
        connection_mask[index] = True

    activation_mask = np.zeros((row_count, len(ACTIVATIONS)), bool)
    for node, row in rows.items():
        if is_hidden(node):
            activation_index = list(ACTIVATIONS).index(genome.hidden[node])
            activation_mask[row, activation_index] = True

    rescalings = [genome.inputs[spec.name] for spec in OBSERVATIONS]
    offset, scale = np.array(rescalings, np.float32).T
    return Network(weights, connection_mask, activation_mask, offset, scale, genome.course)


def assign_row_indices(genes: Iterable[Gene], hidden_capacity: int) -> dict[Node, int]:
    """The first `hidden_capacity` rows are hidden nodes or padding, and the last is the output."""
    rows = {node: row for row, node in enumerate(sort_nodes_topologically(genes))}
    rows[OUTPUT] = hidden_capacity
    return rows


def assign_column_indices(rows: dict[Node, int]) -> dict[Node, int]:
    """The columns are the inputs, the bias, and then one for each row."""
    sources = get_source_nodes()
    columns = {node: column for column, node in enumerate(sources)}
    for node, row in rows.items():
        columns[node] = len(sources) + row
    return columns


def stack_networks(genomes: Sequence[Genome], config: Config) -> Network:
    """Return a population. Each new shape triggers a compilation, so the padding grows in steps."""
    hidden_count = max(len(genome.hidden) for genome in genomes)
    hidden_capacity = 6
    while hidden_capacity < hidden_count:
        hidden_capacity *= 2
    hidden_capacity = min(hidden_capacity, max(config.max_hidden, hidden_count))
    networks = [build_network(genome, hidden_capacity) for genome in genomes]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *networks)  # the same array of each


def replace_weights(genome: Genome, weights: Array) -> Genome:
    """Invert `build_network`: return a copy of `genome` with the values in the matrix `weights`."""
    rows = assign_row_indices(get_active_genes(genome).values(), hidden_capacity=len(weights) - 1)
    columns = assign_column_indices(rows)

    def get_weight(gene: Gene) -> float:
        if gene.enabled and gene.dst in rows:
            return float(weights[rows[gene.dst], columns[gene.src]])
        return gene.weight  # an inactive gene is not in the matrix

    return map_weights(genome, get_weight)


# ── 5. Mutation ───────────────────────────────────────────────────────────────────────────────────
#
# Small random changes: perturb the weights, and add a node or a connection. `perturb_sigma` is tiny
# because the gradient trains the weights. It only makes near-identical genomes act differently.

CONNECT_SIGMA = 0.25  # the standard deviation of a new connection's weight


def mutate(genome: Genome, tracker: InnovationTracker, config: Config, rng: Generator) -> Genome:
    genome = perturb_weights(genome, config.perturb_sigma, rng)
    if rng.random() < config.split_chance and config.max_hidden > 0:
        genome = split_connection(genome, tracker, rng)
    if rng.random() < config.connect_chance:
        genome = add_connection(genome, tracker, rng)
    return genome


def perturb_weights(genome: Genome, sigma: float, rng: Generator) -> Genome:
    return map_weights(genome, lambda gene: gene.weight + rng.normal(0, sigma))


def split_connection(genome: Genome, tracker: InnovationTracker, rng: Generator) -> Genome:
    """NEAT's add-node mutation: insert a node into a random gene, and disable that gene. The new
    genes have weight 1 in and the old weight out, which often changes the output only slightly."""
    enabled_genes = get_enabled_genes(genome)
    if not enabled_genes:
        return genome
    old_gene = sample_item(enabled_genes, rng)
    activation = sample_item(list(ACTIVATIONS), rng)
    node = tracker.get_split_node_id(old_gene, activation)
    disabled_gene = old_gene._replace(enabled=False)
    incoming_gene = Gene(old_gene.src, node, 1.0)
    outgoing_gene = Gene(node, old_gene.dst, old_gene.weight)
    genome = add_node(genome, node, activation)
    return add_genes(genome, [disabled_gene, incoming_gene, outgoing_gene], tracker)


def add_connection(genome: Genome, tracker: InnovationTracker, rng: Generator) -> Genome:
    """Connect two random nodes, unless they are already connected or it would create a cycle."""
    src = sample_item([*genome.inputs, BIAS, *genome.hidden], rng)
    dst = sample_item([OUTPUT, *genome.hidden], rng)
    enabled_genes = get_enabled_genes(genome)
    is_connected = any(gene.src == src and gene.dst == dst for gene in enabled_genes)
    if is_connected or is_cyclic_connection(enabled_genes, src, dst):
        return genome
    gene = Gene(src, dst, rng.normal(0, CONNECT_SIGMA))
    return add_genes(genome, [gene], tracker)


def sample_item[T](items: Sequence[T], rng: Generator) -> T:
    """Sample uniformly. `rng.choice` would first convert `items` to an array."""
    return items[int(rng.integers(len(items)))]


# ── 6. Crossover ──────────────────────────────────────────────────────────────────────────────────
#
# Align the parents by innovation number. A gene that both have inherits its weight from a random
# parent, and `enabled` from `parent1`. A gene that only one has is always inherited (that is Ha's
# rule, whereas NEAT inherits it only from the fitter parent). The union of two acyclic parents can
# contain a cycle, so each added gene is checked.


def crossover(parent1: Genome, parent2: Genome, rng: Generator) -> Genome:
    """Here gene 9 of `parent2` would create the cycle 7 -> 8 -> 7, so it is inherited disabled.

    >>> hidden = {7: "tanh", 8: "sin"}
    >>> parent1 = Genome(hidden, {0: Gene(BIAS, 7, 1.0), 8: Gene(7, 8, 1.0)})
    >>> parent2 = Genome(hidden, {0: Gene(BIAS, 7, 2.0), 9: Gene(8, 7, 2.0)})
    >>> child = crossover(parent1, parent2, np.random.default_rng(2))
    >>> for innovation, gene in child.genes.items():
    ...     print(innovation, gene)
    0 Gene(src='bias', dst=7, weight=2.0, enabled=True)
    8 Gene(src=7, dst=8, weight=1.0, enabled=True)
    9 Gene(src=8, dst=7, weight=2.0, enabled=False)
    """
    genes = dict(parent1.genes)
    for innovation, gene2 in parent2.genes.items():
        if innovation in parent1.genes:
            if rng.random() < 0.5:
                gene1 = parent1.genes[innovation]
                genes[innovation] = gene1._replace(weight=gene2.weight)
        elif is_cyclic_connection(genes.values(), gene2.src, gene2.dst):
            genes[innovation] = gene2._replace(enabled=False)
        else:
            genes[innovation] = gene2
    hidden = parent1.hidden | parent2.hidden  # the union of their nodes
    return replace(parent1, hidden=hidden, genes=genes)


# ── 7. Reproduction ───────────────────────────────────────────────────────────────────────────────
#
# The elites and the hall of fame survive unchanged. Each species has an equal share of the
# remaining population as its children, whose parents are usually its best members. But with
# probability `extinction_chance`, the best species first replaces the worst, elite included.

RANK_DECAY = 0.2  # a parent's selection probability, relative to that of the next higher rank
INTERSPECIES_PROBABILITY = 0.6  # that parent2 is any species' elite, which propagates useful nodes


def reproduce(run: Run, tracker: InnovationTracker, task: "Task", rng: Generator) -> list[Genome]:
    """Return the next population."""
    config = run.config
    if not run.species:  # the first generation
        return [make_minimal_genome(config.course, tracker, rng) for _ in range(config.population)]
    parent_species = list(run.species)
    if rng.random() < config.extinction_chance:
        # Extinction: the best species gets the worst one's offspring, so its elite is copied twice.
        parent_species[-1] = parent_species[0]

    elites = get_genomes(get_elites(parent_species))
    remaining_count = config.population - len(elites)
    retained = get_genomes(run.hall_of_fame)
    retained = retained[: remaining_count // 2]  # all, unless too few children would remain
    children = []
    for child_index in range(remaining_count - len(retained)):
        species = parent_species[child_index % len(parent_species)]  # round-robin
        child = make_child(species, elites, tracker, config, rng)
        children.append(enforce_node_limit(child, task.node_limit, rng))
    return elites + retained + children


def make_child(
    species: Species,
    elites: list[Genome],
    tracker: InnovationTracker,
    config: Config,
    rng: Generator,
) -> Genome:
    parent1 = select_parent(species, rng)
    child = parent1
    if rng.random() < config.crossover_chance:
        if rng.random() < INTERSPECIES_PROBABILITY:
            parent2 = sample_item(elites, rng)
        else:
            parent2 = select_parent(species, rng)
        child = crossover(parent1, parent2, rng)
    child = mutate(child, tracker, config, rng)
    return prune_genome(child)


def select_parent(species: Species, rng: Generator) -> Genome:
    """Select by rank: good genomes differ too little for fitness-proportionate selection."""
    rank = 0
    while rank + 1 < len(species) and rng.random() < RANK_DECAY:
        rank += 1
    return species[rank].genome


def prune_genome(genome: Genome) -> Genome:
    """Ours: return a copy without disabled genes, or any subgraph with no path to the output."""
    genes = get_active_genes(genome)
    used_nodes = {gene.src for gene in genes.values()}
    hidden = {node: activation for node, activation in genome.hidden.items() if node in used_nodes}
    return replace(genome, hidden=hidden, genes=genes)


def enforce_node_limit(genome: Genome, node_limit: int, rng: Generator) -> Genome:
    """Ours: remove random hidden nodes until at most `node_limit` remain."""
    while genome.hidden and len(genome.hidden) > node_limit:
        node = sample_item(list(genome.hidden), rng)
        genome = remove_node(genome, node)
    return genome


def remove_node(genome: Genome, node: int) -> Genome:
    """Delete the outgoing genes of `node`, then prune it and any node that only it reads."""
    genes = {innovation: gene for innovation, gene in genome.genes.items() if gene.src != node}
    return prune_genome(replace(genome, genes=genes))


# ── 8. Evaluation ─────────────────────────────────────────────────────────────────────────────────
#
# A Task defines the episodes on which genomes are evaluated and trained. This one is the article's,
# on whole levels, and `--recipe article` uses it. Section 12 derives our default from it.
#
# `task.compiled.f(networks, ...)` is `game.map_population(f, networks, ...)`, compiled: it applies
# a function `f` of one network to a population, with `jax.vmap`. Any `task` parameter of `f` is
# already bound. Only the first other one is mapped, so it is a tuple if a genome has more values.


class Episodes(NamedTuple):
    """One episode per environment. Each array has a leading [envs] axis."""

    levels: game.Level
    initial_states: game.EnvState


class Task:
    ignored_settings = ["drill_count", "focus", "alignment", "candidates"]
    compiled: "CompiledFunctions"  # set by `compile_task`

    def __init__(self, config: Config) -> None:
        self.config = config
        self.course = game.COURSES[config.course]
        self.episode_frames = config.max_frames
        self.evaluation_env_count = len(config.eval_seeds) or config.level_count
        self.update_env_count = config.batch_size  # the episodes of one REINFORCE update
        # The frames of which a gradient is computed at once, to estimate memory (section 15).
        self.gradient_frame_count = max(config.batch_size, LEARNER_CHUNK_ENVS) * config.max_frames
        self.update_count = config.updates  # the updates of one optimization
        self.learner_count = min(config.population, config.clusters * config.learners)
        self.node_limit = config.max_hidden  # for a child
        self.candidate_count = 0  # see section 13

    @cached_property  # computed on first use, and then stored
    def selection_levels(self) -> game.Level:
        seeds = self.config.eval_seeds or self.sample_level_seeds()
        return game.make_levels(self.course, seeds, self.config.max_frames)

    def sample_level_seeds(self) -> list[int]:
        # A list can seed a generator. Generation g uses [seed, g], so this uses a different list.
        rng = np.random.default_rng([self.config.seed, 0, 1])
        return game.sample_training_seeds(rng, self.config.level_count)

    def sample_evaluation_episodes(self, run: Run, rng: Generator) -> Episodes:
        """Return the episodes on which the whole population is evaluated."""
        return Episodes(self.selection_levels, game.reset_envs(self.selection_levels))

    def compute_returns(self, final_states: game.EnvState) -> Array:
        return final_states.episode_return

    # The remaining methods are for REINFORCE (section 10).

    def train_genomes(
        self, genomes: list[Genome], run: Run, tracker: InnovationTracker, rng: Generator
    ) -> list[Genome]:
        trained, _ = optimize_genomes(genomes, self.update_count, run, self, rng)
        return trained

    def sample_training_episodes(self, count: int, run: Run, rng: Generator) -> Episodes:
        """Return `count` episodes, on new levels or all on level `pg_seed`."""
        seeds = game.sample_training_seeds(rng, count)
        if self.config.pg_seed is not None:
            seeds = [self.config.pg_seed] * count
        levels = game.make_levels(self.course, seeds, self.config.max_frames)
        return Episodes(levels, game.make_initial_state(levels))

    def make_batch(self, final_states: game.EnvState, trajectory: game.Transition) -> "Batch":
        return make_level_batch(trajectory, self.config)


def evaluate_genomes(genomes: list[Genome], episodes: Episodes, task: Task) -> list[Individual]:
    networks = stack_networks(genomes, task.config)
    returns = task.compiled.compute_episode_returns(networks, episodes)  # [genomes, envs]
    individuals = []
    for genome, genome_returns in zip(genomes, returns, strict=True):
        fitness = compute_fitness(genome, genome_returns, task.config)
        individuals.append(Individual(genome, fitness))
    return individuals


def compute_episode_returns(task: Task, network: Network, episodes: Episodes) -> Array:
    """Run one network, without exploration noise. Return the return of each episode, [envs]."""
    final_states = game.run_episodes(policy, network, *episodes)
    return task.compute_returns(final_states)


def compute_fitness(genome: Genome, returns: Array, config: Config) -> float:
    """Of two genomes with the same mean of `returns`, the one with fewer genes is fitter."""
    mean_return = float(np.mean(returns, dtype=float))  # float64 reduces the rounding error
    if not math.isfinite(mean_return):
        raise UserError(f"a mean return is {mean_return}; expected every reward to be finite")
    size_penalty = 1 + config.penalty * math.sqrt(len(genome.genes))
    if mean_return > 0:
        return mean_return / size_penalty
    return mean_return * size_penalty  # dividing would increase a negative return


# ── 9. Speciation ─────────────────────────────────────────────────────────────────────────────────
#
# With global competition, the best lineage would soon take over the population, and a new topology
# would be eliminated before its weights were trained. So genomes compete within species. NEAT forms
# species with a distance threshold, and shares fitness within them. Ha fixes the number of species,
# and allocates the same number of offspring to each.
#
# PAM ("partitioning around medoids") clusters by distances alone: it selects a few genomes, the
# *medoids*, such that every genome is near one of them. The *cost* of a set of medoids is the sum,
# over all genomes, of the distance to the nearest medoid.

DISJOINT_COEFFICIENT = 10
WEIGHT_COEFFICIENT = 0.1
PAM_SAMPLE_SIZE = 32  # medoids come from a sample, or the running time would grow as population^2


def speciate(population: list[Individual], count: int, rng: Generator) -> list[Species]:
    """Partition `population` into at most `count` species."""
    genomes = get_genomes(population)
    sample_size = max(PAM_SAMPLE_SIZE, 2 * count)
    permutation = rng.permutation(len(genomes))
    sample = [genomes[index] for index in permutation[:sample_size]]
    medoid_indices = find_medoids(compute_distance_matrix(sample, sample), count)
    medoids = [sample[index] for index in medoid_indices]

    nearest_medoids = compute_distance_matrix(genomes, medoids).argmin(axis=1)  # [genomes]
    clusters: list[Species] = [[] for _ in medoids]
    for individual, medoid in zip(population, nearest_medoids, strict=True):
        clusters[medoid].append(individual)
    return [sort_by_fitness(cluster) for cluster in clusters if cluster]  # equal medoids share one


def compute_distance_matrix(rows: Sequence[Genome], columns: Sequence[Genome]) -> Array:
    return np.array([[compute_compatibility_distance(a, b) for b in columns] for a in rows])


def compute_compatibility_distance(genome1: Genome, genome2: Genome) -> float:
    """The main term counts disjoint genes, which only one has (including NEAT's "excess" genes).
    NEAT divides that by the gene count, and the article by the node count.

    These two have three nodes. One gene is disjoint, and the matching gene's weights differ by 2:

    >>> inputs = {"gap": Rescaling(offset=0, scale=1)}
    >>> genome1 = Genome({}, {0: Gene("gap", OUTPUT, 1.0)}, inputs)
    >>> genome2 = Genome({}, {0: Gene("gap", OUTPUT, 3.0), 1: Gene(BIAS, OUTPUT, 1.0)}, inputs)
    >>> round(compute_compatibility_distance(genome1, genome2), 2)  # 10 * 1/3 + 0.1 * 2
    3.53
    """
    matching_count = 0
    weight_difference = 0.0
    for innovation, gene in genome1.genes.items():
        if innovation in genome2.genes:
            matching_count += 1
            weight_difference += abs(gene.weight - genome2.genes[innovation].weight)
    disjoint_count = len(genome1.genes) + len(genome2.genes) - 2 * matching_count
    max_hidden_count = max(len(genome1.hidden), len(genome2.hidden))
    node_count = len(genome1.inputs) + 2 + max_hidden_count  # 2 for the bias and the output
    topology_term = DISJOINT_COEFFICIENT * disjoint_count / node_count
    weight_term = WEIGHT_COEFFICIENT * weight_difference / max(1, matching_count)
    return topology_term + weight_term


def find_medoids(distances: Array, count: int) -> list[int]:
    """Select `count` medoids by PAM, given the pairwise `distances` [points, points].

    >>> points = np.array([0.0, 1, 2, 10, 11, 12])
    >>> distances = abs(points[:, None] - points)
    >>> sorted(find_medoids(distances, 2))  # the middle point of each cluster
    [1, 4]
    """
    # Build phase: greedily add the medoid that gives the lowest cost.
    medoids: list[int] = []
    for _ in range(count):
        costs = compute_medoid_costs(distances, medoids)
        medoids.append(int(costs.argmin()))

    # Swap phase: replace a medoid with another point, while the best such swap lowers the cost.
    while True:
        swap_costs = np.zeros((count, len(distances)))  # [removed medoid, added point]
        for index in range(count):
            remaining = medoids[:index] + medoids[index + 1 :]
            swap_costs[index] = compute_medoid_costs(distances, remaining)
        removed, added = np.unravel_index(swap_costs.argmin(), swap_costs.shape)
        current_cost = distances[medoids].min(axis=0).sum()
        if swap_costs[removed, added] >= current_cost - 1e-9:  # the tolerance is for rounding error
            return medoids
        medoids[removed] = int(added)


def compute_medoid_costs(distances: Array, medoids: list[int]) -> Array:
    """Return, for each point, the cost of `medoids` with that point added."""
    # The distance from each point to its nearest medoid, [points], is infinite if there is none.
    current_distances = distances[medoids].min(axis=0, initial=np.inf)
    new_distances = np.minimum(distances, current_distances)  # [added medoid, points]
    return new_distances.sum(axis=1)


def select_learners(all_species: list[Species], task: Task) -> list[Individual]:
    """Return the `learners` fittest members of each species, preferring those within `node_limit`,
    which have capacity for a candidate node (section 13).

    The article trains every genome. But gradients dominate the running time, and a budget divided
    among 100 genomes trains none of them well, so by default each species has one learner.
    """

    def is_above_limit(individual: Individual) -> bool:
        return len(individual.genome.hidden) > task.node_limit

    learners = []
    for species in all_species:
        priority_order = sorted(species, key=is_above_limit)  # ties keep their order, by fitness
        learners += priority_order[: task.config.learners]
    return learners


# ── 10. REINFORCE ─────────────────────────────────────────────────────────────────────────────────
#
# No labels give the correct action, so the policy *explores*: it flaps with probability
# sigmoid(logit / temperature). sigmoid(x) = 1 / (1 + exp(-x)) rises from 0 to 1, and is 1/2 at 0.
# So a high logit means "probably flap", and a higher temperature makes the actions more random.
#
# The objective is to maximize the mean return. The *gradient* of a function f, grad f, is its
# derivative with respect to each weight, and a small step along it increases f. The game is not
# differentiable, but an episode's probability P is, and that is sufficient (Williams, 1992):
#
#   1. The mean return is the sum, over all possible episodes, of P * return.
#   2. The weights affect only P, so its gradient is the sum of grad P * return.
#   3. By the chain rule, grad P = P * grad log P. So that sum is the *mean* of return * grad log P.
#   4. P is the product of the probabilities of the actions, so log P is a sum over the frames.
#   5. The Ps sum to 1 for any weights, so the mean of constant * grad log P is 0.
#   6. So subtracting a *baseline* from every return keeps the mean, and can reduce the variance.
#
# Return minus baseline is the *advantage*. An action with a positive one becomes more probable.

RMSPROP_DECAY = 0.9  # the decay rate of the running mean square
RETAINED_BATCH_COUNT = 4  # an optimization returns its last batches, for section 13


class Batch(NamedTuple):
    """The frames from which one update computes its gradient. Each array is [frames]."""

    observation: game.Observation
    action: Array  # True for a flap
    advantage: Array
    importance_weight: Array  # the frame's weight in the loss


def optimize_genomes(
    genomes: list[Genome], update_count: int, run: Run, task: Task, rng: Generator
) -> tuple[list[Genome], Any]:
    """Return `genomes` after `update_count` updates each, and their last batches."""
    if update_count == 0:
        return genomes, None
    learning_rates = compute_learning_rates(update_count, run)

    def split_into_updates(array: Array) -> Array:
        return array.reshape(update_count, task.update_env_count, *array.shape[1:])

    episodes = task.sample_training_episodes(update_count * task.update_env_count, run, rng)
    episodes = jax.tree.map(split_into_updates, episodes)

    # To explore, a learner flaps when logit + noise > 0. By definition, *logistic* noise is below x
    # with probability sigmoid(x / scale), so scale = `temperature` gives the required probability.
    # Sampling it is slow, so there is one table, which each update rotates by a random offset.
    noise = rng.logistic(0, task.config.temperature, (task.episode_frames, task.update_env_count))
    noise_offsets = rng.integers(len(noise), size=(len(genomes), update_count))

    learners = (stack_networks(genomes, task.config), noise_offsets)
    results = task.compiled.optimize_weights(learners, episodes, learning_rates, noise)
    all_weights, gradient_norms, last_batches = results
    report_nonfinite_values(gradient_norms, "a gradient", task)
    return list(map(replace_weights, genomes, all_weights)), last_batches


def compute_learning_rates(update_count: int, run: Run) -> Array:
    """Return one learning rate per update. Early generations are far from an optimum, so their
    rates are higher. Within an optimization the rate decays, so that the weights converge."""
    config = run.config
    if config.updates == 0:
        return np.zeros(update_count)  # section 13 still collects a batch
    total_generations = run.age + run.generation
    initial_rate = config.learning_rate + config.head_start / math.sqrt(total_generations)
    return initial_rate * np.geomspace(1, config.final_rate, update_count)


def optimize_weights(
    task: Task,
    learner: tuple[Network, Array],
    all_episodes: Episodes,  # [updates, envs, ...]
    learning_rates: Array,  # [updates]
    noise_table: Array,  # [frames, envs]
) -> tuple[Array, Array, Batch | None]:
    """Train one network. Return its weights, its gradients' L1 norms [updates] and last batches."""
    initial_network, noise_offsets = learner

    def run_update(carry: tuple[Network, Array], inputs: Any) -> tuple[Any, Any]:
        network, mean_square = carry
        (levels, states), learning_rate, noise_offset = inputs

        noise = jnp.roll(noise_table, -noise_offset, axis=0)
        final_states, trajectory = game.collect_trajectory(policy, network, levels, states, noise)
        batch = task.make_batch(final_states, trajectory)

        # `jax.grad` differentiates a function by the chain rule: the "backprop" in Backprop NEAT.
        # The gradient is with respect to the first argument, and the others are held constant.
        gradient = jax.grad(compute_reinforce_loss)(network.weights, network, batch, task.config)
        norm = jnp.abs(gradient).sum()
        gradient = jnp.where(jnp.isfinite(norm), gradient, 0)  # one NaN would corrupt every weight

        weights, mean_square = apply_rmsprop(network.weights, mean_square, gradient, learning_rate)
        next_carry = (replace(network, weights=weights), mean_square)
        return next_carry, (norm, batch)  # `lax.scan` passes on the first, and stacks the second

    initial_carry = (initial_network, jnp.zeros_like(initial_network.weights))
    all_inputs = (all_episodes, learning_rates, noise_offsets)
    (network, _), (norms, batches) = lax.scan(run_update, initial_carry, all_inputs)
    last_batches = jax.tree.map(lambda array: array[-RETAINED_BATCH_COUNT:].ravel(), batches)
    return network.weights, norms, last_batches if task.candidate_count else None


def make_level_batch(trajectory: game.Transition, config: Config) -> Batch:
    """Use every frame of whole episodes. The returns are *standardized*: their mean is the
    baseline, and dividing by their standard deviation gives long and short episodes one scale."""
    returns = compute_discounted_returns(trajectory.reward, config.discount)
    baseline = returns.mean(where=trajectory.valid)
    sigma = returns.std(where=trajectory.valid) + 1e-8
    advantage = (returns - baseline) / sigma
    importance_weight = jnp.where(trajectory.valid, 1.0, 0.0)
    batch = Batch(trajectory.observation, trajectory.action, advantage, importance_weight)
    return jax.tree.map(jnp.ravel, batch)  # [frames, envs] -> [frames * envs]


def compute_discounted_returns(rewards: Array, discount: float) -> Array:
    """An action affects only later rewards, and probably affects the earliest of them most. So
    each frame's return is its reward, plus `discount` times the next frame's return.

    >>> compute_discounted_returns(np.array([1.0, 0.0, 8.0]), discount=0.5).tolist()
    [3.0, 4.0, 8.0]
    """

    def accumulate_return(next_return: jax.Array, reward: Array) -> tuple[jax.Array, jax.Array]:
        current_return = discount * next_return + reward
        return current_return, current_return  # one for the previous frame, and one to stack

    # As in the article, the frame limit is treated as a terminal state: nothing follows it.
    terminal_return = jnp.zeros_like(rewards[0])
    _, returns = lax.scan(accumulate_return, terminal_return, rewards, reverse=True)
    return returns


def compute_reinforce_loss(weights: Array, network: Network, batch: Batch, config: Config) -> Array:
    """Its gradient is the one derived at the top of this section, negated: a loss is minimized.
    It is a sum instead of a mean, because RMSProp cancels any constant factor."""
    network = replace(network, weights=weights)
    logits = policy(network, batch.observation, unroll=False) / config.temperature
    # P(flap) is sigmoid(logit), and P(wait) is sigmoid(-logit).
    log_prob = jax.nn.log_sigmoid(jnp.where(batch.action, logits, -logits))
    objective = batch.advantage * log_prob  # [frames]
    if config.entropy > 0:  # an entropy bonus keeps the policy exploring
        objective += config.entropy * compute_entropy(logits)
    return -jnp.sum(objective * batch.importance_weight)


def compute_entropy(logits: Array) -> Array:
    """*Entropy* measures randomness: 0 for a certain action, and log 2 for P(flap) = 1/2."""
    p_flap = jax.nn.sigmoid(logits)
    p_wait = 1 - p_flap
    log_p_flap = jax.nn.log_sigmoid(logits)
    log_p_wait = jax.nn.log_sigmoid(-logits)
    return -p_flap * log_p_flap - p_wait * log_p_wait


def apply_rmsprop(
    weights: Array, mean_square: Array, gradient: Array, learning_rate: Array
) -> tuple[Array, Array]:
    """Gradient magnitudes vary widely between genes. RMSProp divides each gradient by the root of
    its running `mean_square`, so that every weight changes by about `learning_rate`."""
    decay = jnp.where(mean_square > 0, RMSPROP_DECAY, 0)  # the first gradient initializes the mean
    mean_square = decay * mean_square + (1 - decay) * gradient**2
    step = learning_rate * gradient / (jnp.sqrt(mean_square) + 1e-8)
    return weights - step, mean_square


# ── 11. Rollback and ranking ──────────────────────────────────────────────────────────────────────
#
# REINFORCE is noisy, so training can make a genome worse. *Rollback* then restores its weights.

HALL_OF_FAME_SIZE = 5

type Outcomes = dict[Individual, Individual]  # learner -> its trained version, or itself


def roll_back_learners(
    learners: list[Individual], trained: list[Individual], config: Config
) -> Outcomes:
    """Accept each of `trained`, unless its fitness decreased by more than `allowed_loss`."""
    outcomes = {}
    for before, after in zip(learners, trained, strict=True):
        is_accepted = after.fitness >= before.fitness - config.allowed_loss
        outcomes[before] = after if is_accepted else before
    return outcomes


def rank_species(
    all_species: list[Species], outcomes: Outcomes, generation: int, task: Task
) -> list[Species]:
    """Make each species' best learner its elite, and sort the species by their elites' fitness."""
    best_learners = []
    all_others = []
    for species in all_species:
        learners = sort_by_fitness(outcomes[member] for member in species if member in outcomes)
        non_learners = [member for member in species if member not in outcomes]
        best_learners.append(learners[0])
        all_others.append(sort_by_fitness(learners[1:] + non_learners))
    elites = evaluate_elites(get_genomes(best_learners), generation, task)
    return sort_species([elite, *others] for elite, others in zip(elites, all_others, strict=True))


def sort_species(all_species: Iterable[Species]) -> list[Species]:
    return sorted(all_species, key=lambda species: species[0].fitness, reverse=True)


def evaluate_elites(
    genomes: list[Genome], generation: int, task: Task, levels: game.Level | None = None
) -> list[Individual]:
    """`levels` defaults to the selection levels, which are fixed, so generations are comparable."""
    networks = stack_networks(genomes, task.config)
    levels = levels or task.selection_levels
    all_states = task.compiled.run_episodes(networks, levels)  # [genomes, levels]
    elites = []
    for index, genome in enumerate(genomes):
        final_states = game.index_tree(all_states, index)
        fitness = compute_fitness(genome, final_states.episode_return, task.config)
        score = float(final_states.score.mean())
        elites.append(Individual(genome, fitness, score, generation, final_states))
    return elites


def update_hall_of_fame(
    hall_of_fame: list[Individual], all_species: list[Species]
) -> list[Individual]:
    """Return the best elites so far. An elite whose genes are unchanged is not added again."""
    known_genes = [elite.genome.genes for elite in hall_of_fame]
    new_elites = [each for each in get_elites(all_species) if each.genome.genes not in known_genes]
    size = max(HALL_OF_FAME_SIZE, len(hall_of_fame))  # a checkpoint may have a larger one
    return sort_by_fitness(hall_of_fame + new_elites)[:size]


# ════════════════════════════ The article's algorithm is complete here ════════════════════════════
#
# ── 12. Segments (ours) ───────────────────────────────────────────────────────────────────────────
#
# REINFORCE on whole levels is inefficient and has high variance. By default we make three changes.
#
#   - *Prioritized sampling*. A trained policy passes about 97% of pipes, and those contribute
#     almost no gradient. So it trains on *segments* of levels, most of them where an elite has just
#     died (Prioritized Level Replay, Jiang et al., 2021, prioritizes whole levels). The rest are
#     sampled uniformly, to prevent forgetting.
#   - A *group baseline*. A return depends more on the pipe's difficulty than on the actions. So a
#     group of episodes runs on each segment, differing only in their exploration noise, and the
#     baseline is the group's mean return, as in GRPO (Shao et al., 2024).
#   - *Importance sampling*. On most frames the action is almost certain, and the gradient is nearly
#     0. So `sample_frames` skips most of those.
#
# A segment lasts as long as one pipe: 75 frames. Most start *mid-level*, as the bird leaves the
# previous gap. A few are *openings*, a level's own first frames, which no other segment covers. An
# opening ends before the first pipe, and trains the first flaps: see `is_pixel_aligned`.

OPENING_PROBABILITY = 0.13  # that a segment is an opening, wherever the elites die
SHAPING_COEFFICIENT = 0.006  # the weight of the game's reward, which favors a later death
GROUP_SIZE = 8  # episodes per segment in an update


class SegmentTask(Task):
    """The population is evaluated and trained on segments. Only elites run whole levels."""

    ignored_settings = ["discount"]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        world = self.course.world
        self.pipe_count = count_segment_pipes(self.course)
        last_frame = world.count_frames_to_pass(1 + self.pipe_count)
        self.episode_frames = last_frame - world.count_frames_to_pass(1)
        self.evaluation_env_count = config.drill_count
        self.update_env_count = config.batch_size * GROUP_SIZE
        self.gradient_frame_count = self.update_env_count
        self.candidate_count = config.candidates
        if self.candidate_count > 0:  # see section 13
            self.node_limit -= 1
            self.update_count = max(1, math.ceil(config.updates / 2))

    @cached_property
    def training_levels(self) -> game.Level:
        """The selection levels, unless `pg_seed` or `eval_seeds` makes the two sets differ."""
        config = self.config
        if config.pg_seed is None and not config.eval_seeds:
            return self.selection_levels
        seeds = self.sample_level_seeds() if config.pg_seed is None else [config.pg_seed]
        return game.make_levels(self.course, seeds, config.max_frames)

    def sample_evaluation_episodes(self, run: Run, rng: Generator) -> Episodes:
        return sample_segments(self.evaluation_env_count, self.selection_levels, run, self, rng)

    def compute_returns(self, final_states: game.EnvState) -> Array:
        return compute_segment_returns(self.course.world, final_states, self.config)

    def train_genomes(
        self, genomes: list[Genome], run: Run, tracker: InnovationTracker, rng: Generator
    ) -> list[Genome]:
        """Run one optimization, or two of half the length with a candidate search between them."""
        genomes, batches = optimize_genomes(genomes, self.update_count, run, self, rng)
        if self.candidate_count > 0:
            genomes = run_candidate_search(genomes, batches, tracker, self, rng)
            genomes, _ = optimize_genomes(genomes, self.config.updates // 2, run, self, rng)
        return genomes

    def sample_training_episodes(self, count: int, run: Run, rng: Generator) -> Episodes:
        segments = sample_segments(count // GROUP_SIZE, self.training_levels, run, self, rng)
        return jax.tree.map(lambda array: array.repeat(GROUP_SIZE, axis=0), segments)

    def make_batch(self, final_states: game.EnvState, trajectory: game.Transition) -> Batch:
        advantages = compute_advantages(self.compute_returns(final_states))
        return make_segment_batch(trajectory, advantages, self.config)


TASKS: dict[str, type[Task]] = {"drills": SegmentTask, "levels": Task}  # by the setting `episodes`


def sample_segments(
    count: int, levels: game.Level, run: Run, task: SegmentTask, rng: Generator
) -> Episodes:
    """Sample `count` segments of `levels`. Each is a short level, with an initial state."""
    deaths = find_death_locations(get_elites(run.species), levels, task)
    level_index, last_pipe = sample_pipe_locations(count, levels, deaths, run.config.focus, rng)
    is_opening = rng.random(count) < OPENING_PROBABILITY
    first_pipe = np.maximum(0, last_pipe + 1 - task.pipe_count)
    first_pipe[is_opening] = 0

    # Copy the segment's pipes, and the next one, which the bird observes.
    pipes = first_pipe[:, None] + np.arange(task.pipe_count + 1)  # [segments, pipe_count + 1]
    pipes %= levels.top.shape[1]  # wrap around in a very short level
    top = levels.top[level_index[:, None], pipes]
    gap = levels.gap[level_index[:, None], pipes]
    segments = game.Level(top, gap, levels.world, task.episode_frames)

    # Build both initial states for every segment, and then select between them field by field.
    previous = (level_index, np.maximum(0, first_pipe - 1))  # pipe 0 has none, and uses its own gap
    midlevel_states = sample_midlevel_states(
        segments, levels.top[previous], levels.gap[previous], rng
    )
    opening_states = game.make_initial_state(segments)

    def select_field(opening: Array, midlevel: Array) -> Array:
        return np.where(is_opening, opening, midlevel).astype(opening.dtype)

    return Episodes(segments, jax.tree.map(select_field, opening_states, midlevel_states))


def find_death_locations(
    elites: list[Individual], levels: game.Level, task: Task
) -> list[tuple[int, int]]:
    """Return the level index and the pipe index of each death of one of `elites` on `levels`."""
    if elites and levels is not task.selection_levels:
        elites = evaluate_elites(get_genomes(elites), 0, task, levels)
    locations = []
    for elite in elites:
        for level_index in np.flatnonzero(~elite.final_states.alive).tolist():
            pipe = game.get_current_pipe(levels.world, int(elite.final_states.frame[level_index]))
            locations.append((level_index, pipe.index))
    return locations


def sample_pipe_locations(
    count: int, levels: game.Level, deaths: list[tuple[int, int]], focus: float, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return level and pipe indices: from `deaths` with probability `focus`, or else uniform."""
    level_count, pipe_count = levels.top.shape
    level_indices = rng.integers(level_count, size=count)
    pipe_indices = rng.integers(pipe_count - 1, size=count)  # the last pipe is never reached
    if deaths:
        is_prioritized = rng.random(count) < focus
        sampled_deaths = rng.choice(deaths, size=count)  # [count, 2]
        level_indices = np.where(is_prioritized, sampled_deaths[:, 0], level_indices)
        pipe_indices = np.where(is_prioritized, sampled_deaths[:, 1], pipe_indices)
    return level_indices, pipe_indices


def sample_midlevel_states(
    segments: game.Level, top: Array, gap: Array, rng: Generator
) -> game.EnvState:
    """Sample birds that have just passed the gaps `top` and `gap` [segments], each at a uniform
    height within the gap and a uniform frame of a jump."""
    world = segments.world
    clearance = gap - world.bird_height
    y = (top + rng.random(len(top)) * clearance) * game.TENTHS
    resolution = world.compute_y_resolution(flapped=True)
    y = y // resolution * resolution  # rounded down to a whole pixel

    jump_frame_count = max(1, count_jump_frames(world))  # edited physics may have no jump
    t = rng.integers(jump_frame_count, size=len(top))

    next_pipe = game.get_current_pipe(world, frame=world.count_frames_to_pass(1) + 1)
    state = game.make_initial_state(segments)
    pipes = state.pipes._replace(left=next_pipe.left)
    return state._replace(y=y, t=t, flapped=True, pipes=pipes)


def count_jump_frames(world: game.World) -> int:
    """Count the frames for which a bird stays at or above the height at which it flapped.

    >>> count_jump_frames(game.NEATBIRD)
    13
    """
    total_displacements = world.compute_displacements(flapped=True).cumsum()
    return int(np.sum(total_displacements <= 0))


def count_segment_pipes(course: game.Course) -> int:
    """Return the number of pipes in a segment: 1 on every course of the default world."""
    world = course.world
    # If a bird lacks the time to fall from any gap to the next, as with faster pipes, then its exit
    # from the previous gap matters, so a segment includes that pipe.
    free_distance = world.pipe_spacing - world.pipe_width - world.bird_width  # between two pipes
    frame_count = free_distance // game.PIPE_SPEED
    displacements = world.compute_displacements(flapped=False)[:frame_count]  # falling from rest
    possible_descent = displacements.sum() / game.TENTHS
    tops = game.make_levels(course, range(16), game.TEST_FRAMES).top
    required_descent = tops.max() - tops.min()  # from the highest gap to the lowest
    pipe_count = 1 if possible_descent >= required_descent else 2

    # An opening must also last until the first pipe is as near as it is in a mid-level state.
    opening_distance = world.first_pipe + world.pipe_width - world.bird_x - world.pipe_spacing
    return max(pipe_count, math.ceil(opening_distance / world.pipe_spacing))


def compute_segment_returns(world: game.World, states: game.EnvState, config: Config) -> Array:
    """Return 1 for survival, plus two *reward shaping* terms: extra rewards that guide learning.
    They are a fraction of the game's reward, and `alignment` for ending pixel-aligned, dead or
    alive. Neither is potential-based (Ng, Harada and Russell, 1999), so they can change which
    policy is best. Edit this to change the training objective on segments. The game's reward has
    little weight here, although it selects the champion."""
    survival_reward = jnp.where(states.alive, 1.0, 0.0)
    alignment_reward = jnp.where(is_pixel_aligned(world, states.y), config.alignment, 0.0)
    return survival_reward + SHAPING_COEFFICIENT * states.episode_return + alignment_reward


def is_pixel_aligned(world: game.World, y: Array) -> Array:
    """Return whether `y` is one that a mid-level state can have: by default, a whole pixel.

    This is specific to our game, and no part of NEAT. A bird starts at y = 350 px, and is at 351.5,
    357.5 and 371 px after frames 1, 2 and 3:

    >>> is_pixel_aligned(game.NEATBIRD, np.array([3515, 3575, 3710])).tolist()
    [False, False, True]

    After its first flap it moves only by whole pixels. So if that flap is on frame 1 or 2, its y
    ends in .5 for the whole level. Mid-level states never do, so it is then at heights for which it
    was not trained, and misses narrow gaps. The `alignment` reward trains it to wait until frame 3.
    Only openings can lose that reward, which is why some segments are always openings.
    """
    return y % world.compute_y_resolution(flapped=True) == 0


def compute_advantages(returns: Array) -> Array:
    """Subtract from each of `returns` [envs] the mean of its group, which shares a segment."""
    group_returns = returns.reshape(-1, GROUP_SIZE)  # [segments, GROUP_SIZE]
    baseline = group_returns.mean(axis=1, keepdims=True)
    return (group_returns - baseline).ravel()


def make_segment_batch(trajectory: game.Transition, advantages: Array, config: Config) -> Batch:
    """Sample as many frames as there are environments, in proportion to the size of their gradient.
    For a sigmoid, the derivative of log P by the logit is the action (1 or 0) minus P(flap)."""
    logits = trajectory.logit / config.temperature  # [frames, envs]
    p_flap = jax.nn.sigmoid(logits)
    sampling_weights = jnp.abs(advantages * (trajectory.action - p_flap))
    if config.entropy > 0:  # the bonus has a derivative too, even where the advantage is 0
        sampling_weights += config.entropy * jnp.abs(logits * p_flap * (1 - p_flap))
    sampling_weights = jnp.where(trajectory.valid, sampling_weights, 0)
    frames, envs, importance_weights = sample_frames(sampling_weights, count=len(advantages))
    sampled = jax.tree.map(lambda array: array[frames, envs], trajectory)
    return Batch(sampled.observation, sampled.action, advantages[envs], importance_weights)


def sample_frames(sampling_weights: Array, count: int) -> tuple[Array, Array, Array]:
    """Select `count` entries of `sampling_weights` [frames, envs], in proportion to their values.

    This is *systematic sampling*: take their cumulative sum, one environment after another, and
    select the entries at `count` evenly spaced points of it. An entry is then selected about
    count * weight / total times. Its *importance weight* is the reciprocal of that, so that a
    weighted sum over the sample estimates the sum over all frames. Here the points are 1, 3, 5, 7:

    >>> sampling_weights = jnp.array([[0.0, 2.0], [4.0, 2.0]])
    >>> frames, envs, importance_weights = sample_frames(sampling_weights, count=4)
    >>> frames.tolist(), envs.tolist(), importance_weights.tolist()
    ([1, 1, 0, 1], [0, 0, 1, 1], [0.5, 0.5, 1.0, 1.0])
    """
    # A product with a triangle of ones is `sampling_weights.cumsum(axis=0)`, but faster.
    triangle = jnp.tri(len(sampling_weights))
    frame_sums = jnp.matmul(triangle, sampling_weights, precision="highest")  # [frames, envs]
    env_totals = frame_sums[-1]
    env_sums = jnp.cumsum(env_totals)  # [envs]
    total = env_sums[-1]
    points = (jnp.arange(count) + 0.5) * total / count

    # Find each point's environment, and then its frame, by counting the sums that precede it.
    envs = jnp.searchsorted(env_sums[:-1], points, side="right")
    offsets = points - (env_sums - env_totals)[envs]  # within the environment
    frames = jnp.sum(frame_sums[:-1, envs] <= offsets, axis=0)

    # Rounding, or a total of 0, can select a weight of 0. Its importance weight is then 0 too.
    selected = sampling_weights[frames, envs]
    divisors = count * jnp.where(selected > 0, selected, 1)
    return frames, envs, jnp.sign(selected) * total / divisors


# ── 13. Candidate search (ours) ───────────────────────────────────────────────────────────────────
#
# A narrow gap needs a flap accurate to a few pixels, and so a node sensitive to a few pixels.
# Mutation almost never produces a useful one, and gradients only refine existing nodes. So we
# search a pool of random *candidate* nodes, as in cascade-correlation (Fahlman and Lebiere, 1990).
# A batch gives a target: the frames on which the logit should increase or decrease. The candidate
# that correlates best with it is *installed*: connected to the output with weight 0, which leaves
# the policy unchanged until the next optimization.
#
# A child is limited to `max_hidden` - 1 nodes, which leaves capacity for the candidate. So each
# child of an elite at the limit lacks one of its nodes. Selection favors the child that
# lacks the least useful one, and the search replaces it: evolution decides which nodes to keep.

CANDIDATE_ACTIVATIONS = ("tanh", "sin")  # a threshold and a periodic one; bounded for large weights
MAX_CANDIDATE_WEIGHT = 60
SECONDARY_INPUT_PROBABILITY = 0.2  # that a candidate reads each input other than its primary one


class BestCandidate(NamedTuple):
    activation: Array  # an index into CANDIDATE_ACTIVATIONS
    weights: Array  # [inputs]
    bias: Array


def run_candidate_search(
    genomes: list[Genome], batches: Batch, tracker: InnovationTracker, task: Task, rng: Generator
) -> list[Genome]:
    """Install in each genome that is within `node_limit` the best of its own random candidates."""
    candidates = np.array([sample_candidates(task.candidate_count, rng) for _ in genomes])
    searches = (stack_networks(genomes, task.config), batches, candidates)
    best_candidates, correlations = task.compiled.select_best_candidate(searches)
    report_nonfinite_values(correlations, "a candidate's correlation", task)
    new_genomes = []
    for index, genome in enumerate(genomes):
        has_valid_candidate = np.isfinite(correlations[index]).any()
        if has_valid_candidate and len(genome.hidden) <= task.node_limit:
            genome = install_candidate(genome, game.index_tree(best_candidates, index), tracker)
        new_genomes.append(genome)
    return new_genomes


def sample_candidates(count: int, rng: Generator) -> Array:
    """Return weights [count, inputs]. Each row has one primary input, and any secondary inputs."""
    input_count = len(OBSERVATIONS)
    secondary_weights = rng.uniform(-1, 1, (count, input_count)) ** 3  # cubing puts most near 0
    is_connected = rng.random((count, input_count)) < SECONDARY_INPUT_PROBABILITY
    weights = np.where(is_connected, secondary_weights, 0)

    primary_inputs = rng.integers(input_count, size=count)
    primary_weights = rng.uniform(-1, 1, count)
    weights[np.arange(count), primary_inputs] = primary_weights  # one entry per row
    return MAX_CANDIDATE_WEIGHT * weights


@jax.default_matmul_precision("highest")  # by default, `@` on a GPU keeps only three digits
def select_best_candidate(search: tuple[Network, Batch, Array]) -> tuple[BestCandidate, Array]:
    """Score every candidate with every activation. Return the best pair, and all correlations."""
    network, batch, weights = search  # `weights` is [candidates, inputs]
    inputs = compute_inputs(network, batch.observation)  # [inputs, frames]
    # The logit should increase (+1) where flapping was advantageous, and otherwise decrease (-1).
    # The frames were sampled by gradient magnitude, so the target uses only the sign.
    flap_advantage = jnp.where(batch.action, batch.advantage, -batch.advantage)
    target = jnp.sign(flap_advantage)  # [frames]

    # With large weights, tanh saturates unless its argument is near 0. So each candidate is
    # centered on one frame: its bias makes the preactivation 0 there.
    center_indices = np.linspace(0, len(target) - 1, len(weights), dtype=int)
    centers = inputs[:, center_indices].T  # [candidates, inputs]
    biases = -jnp.sum(weights * centers, axis=1)
    preactivations = weights @ inputs + biases[:, None]  # [candidates, frames]

    outputs = [ACTIVATIONS[name](preactivations) for name in CANDIDATE_ACTIVATIONS]
    # [activations, candidates]
    correlations = jnp.stack([compute_correlations(output, target) for output in outputs])
    scores = jnp.where(jnp.isfinite(correlations), correlations, -1)  # or argmax would select a NaN
    activation, best_index = jnp.unravel_index(scores.argmax(), correlations.shape)
    return BestCandidate(activation, weights[best_index], biases[best_index]), correlations


def compute_correlations(outputs: Array, target: Array) -> Array:
    """Return the squared correlation of each row of `outputs` [candidates, frames] with `target`
    [frames]. Its sign is irrelevant, because the output weight can have either sign."""
    covariance = outputs @ (target - target.mean())  # [candidates]
    variance = outputs.var(axis=1) + 1e-3  # the epsilon penalizes constant candidates
    return covariance**2 / variance  # up to a constant factor


def install_candidate(
    genome: Genome, candidate: BestCandidate, tracker: InnovationTracker
) -> Genome:
    """Return a copy of `genome` with `candidate` as a new hidden node."""
    node = tracker.allocate_node_id()
    weights = [*candidate.weights, candidate.bias]
    genes = []
    for src, weight in zip(get_source_nodes(), weights, strict=True):
        if weight != 0:
            genes.append(Gene(src, node, float(weight)))
    genes.append(Gene(node, OUTPUT, 0.0))
    genome = add_node(genome, node, CANDIDATE_ACTIVATIONS[candidate.activation])
    return add_genes(genome, genes, tracker)


# ════════════════════════════════════ The algorithm ends here ═════════════════════════════════════
#
# ── 14. The fast forward pass ─────────────────────────────────────────────────────────────────────
#
# `activate_network` is `compute_node_values` on a Network's matrix, one row at a time. It computes
# many observations at once, along the last axis, where a CPU's vector instructions can use them.

# *Unrolling* repeats a loop's body in the code. On a GPU that saves many kernel launches per row,
# but it lengthens compilation, so large networks and gradients keep the loop.
MAX_UNROLLED_ROWS = 13


class NodeRow(NamedTuple):
    """The parameters that compute one node."""

    weights: Array  # [columns]
    connection_mask: Array  # [columns]
    activation_mask: Array  # [activations]: True for this node's activation
    chunk_activation_mask: Array  # [activations]: True if any network in the chunk uses it here
    column: Array  # the index at which the node's value is stored


def activate_network(network: Network, inputs: Array, unroll: bool = True) -> Array:
    """Compute the logits [envs] from `inputs` [inputs, envs]."""
    row_count, column_count = network.weights.shape
    input_count, env_count = inputs.shape
    ones = jnp.ones((column_count - input_count, env_count))  # the bias, and rows to overwrite
    values = jnp.concatenate([inputs, ones])  # [columns, envs]

    @partial(jax.checkpoint, prevent_cse=False)  # the gradient recomputes a row, not stores it
    def compute_row(values: jax.Array, row: NodeRow) -> tuple[jax.Array, None]:
        value = activate_node(row, values)
        return values.at[row.column].set(value), None  # `values[row.column] = value`, on a copy

    rows = NodeRow(
        weights=jnp.where(network.connection_mask, network.weights, 0),  # only genes get gradients
        connection_mask=network.connection_mask,
        activation_mask=network.activation_mask,
        chunk_activation_mask=merge_activation_masks(network.activation_mask),
        column=np.arange(column_count - row_count, column_count),
    )
    unroll = unroll and game.is_gpu_backend() and row_count <= MAX_UNROLLED_ROWS
    values, _ = lax.scan(compute_row, values, rows, unroll=unroll)  # one NodeRow per iteration
    return values[-1]


def activate_node(row: NodeRow, values: Array) -> Array:
    """Compute one node's value [envs] from its `row` and all node `values` [columns, envs].

    The obvious code is "if this node uses tanh, apply tanh". But under `vmap` that condition
    differs between networks, so JAX would compute all nine activations for every node and then
    select one: about 20 times the work. A condition that is the same for the whole chunk remains a
    real branch. So we test whether *any* network in the chunk uses tanh in this row. If none does,
    all skip it. Otherwise all compute it, and those that use it keep the result.

    A GPU has spare parallel capacity but stalls at every branch, so there the test is constant.
    """

    def apply_activation(index: int, name: str, value: Array) -> Array:
        preactivation = value
        if name == "multiply":
            # Mask other nodes' factors: an overflowing product has a NaN gradient, even if unused.
            factor_mask = row.connection_mask & row.activation_mask[index]
            terms = row.weights[:, None] * values
            factors = jnp.where(factor_mask[:, None], terms, 1)  # an absent gene is 1, not 0
            # A CPU rarely runs this, and compiles it faster without unrolling.
            preactivation = reduce_in_order(
                jnp.multiply, factors, 16 if game.is_gpu_backend() else 1
            )
        return jnp.where(row.activation_mask[index], ACTIVATIONS[name](preactivation), value)

    # A hidden node uses one activation, and the output none. Other iterations leave `value` as is.
    value = reduce_in_order(jnp.add, row.weights[:, None] * values, unroll=16)
    for index, name in enumerate(ACTIVATIONS):
        is_used = game.is_gpu_backend() or row.chunk_activation_mask[index]
        # `lax.cond(condition, f, g, x)` is a compiled `f(x) if condition else g(x)`.
        value = lax.cond(is_used, partial(apply_activation, index, name), lambda x: x, value)
    return value.clip(-1e38, 1e38)  # because other rows multiply it by 0, and 0 * inf is NaN


def reduce_in_order(operation: Any, terms: Array, unroll: int) -> Array:
    """Add or multiply `terms` [columns, envs] in a loop. The order of `@` depends on the number of
    environments, so rounding would occasionally make a replay differ from the scored episode."""

    def apply_term(total: jax.Array, term: Array) -> tuple[jax.Array, None]:
        return operation(total, term), None  # `lax.scan` would stack a second result

    initial = jnp.full_like(terms[0], operation.identity)  # 0 for a sum, and 1 for a product
    total, _ = lax.scan(apply_term, initial, terms, unroll=unroll)
    return total


@jax.custom_batching.custom_vmap
def merge_activation_masks(mask: Array) -> Array:
    """For one network, return `mask`. Under `vmap`, return the logical OR of all networks' masks.

    That result is the same for every network, which lets them all skip a branch together.

    >>> masks = np.array([[True, False], [False, False]])  # [networks, activations]
    >>> jax.vmap(merge_activation_masks)(masks).tolist()
    [[True, False], [True, False]]
    """
    return mask


@merge_activation_masks.def_vmap  # `jax.vmap` calls this instead of applying its default rule
def merge_mapped_activation_masks(
    axis_size: int, is_mapped: list[bool], masks: jax.Array
) -> tuple[Array, bool]:
    return masks.any(axis=0), False  # False tells JAX that the result has no [networks] axis


def approximate_sine(x: Array) -> Array:
    """Return sin(x), to six decimals for |x| <= 10 and five for |x| <= 100. A CPU vectorizes
    this polynomial, but not `jnp.sin`."""
    half_periods = jnp.round(x / math.pi)
    remainder = x / math.pi - half_periods  # -0.5 to 0.5
    # For remainder r, sin(pi * r) is about 3.14 r - 5.17 r^3 + 2.55 r^5 - ..., by Horner's rule.
    squared = remainder * remainder
    polynomial: Numeric = 0.0776559
    for coefficient in (-0.5982904, 2.5500774, -5.1677101, 3.1415926):
        polynomial = coefficient + squared * polynomial
    sine = remainder * polynomial
    is_odd = half_periods.astype(jnp.int32) % 2 == 1
    return jnp.where(is_odd, -sine, sine)  # each half period negates the sine


# ── 15. Compilation and memory ────────────────────────────────────────────────────────────────────

CHUNK_SIZE = 16  # genomes per vmap on a CPU; with more, `activate_node` skips fewer activations
CHUNK_ENVS = 2048  # a limit on their environments in total, so that they fit in the CPU's cache
LEARNER_CHUNK_ENVS = 4  # the same for learners, which store every frame of their episodes
MAX_MEMORY_BYTES = 4e9  # on a CPU


def get_memory_limit() -> float:
    gpu_statistics = jax.devices()[0].memory_stats() or {}
    return gpu_statistics.get("bytes_limit", MAX_MEMORY_BYTES)


def estimate_learner_memory(task: Task) -> int:
    """Return the bytes that one chunk of learners needs for trajectories, gradients and
    candidates. A chunk is one learner, unless `batch_size` is below LEARNER_CHUNK_ENVS."""
    episode_bytes = 60 * (task.episode_frames + task.candidate_count + task.update_count)
    frame_bytes = 5 * (task.config.max_hidden + 8) ** 2  # each row stores every column's value
    return episode_bytes * task.update_env_count + frame_bytes * task.gradient_frame_count


def check_memory(run: Run) -> None:
    """Reject settings that need more memory than the limit, even with one chunk at a time. Each
    constant is an item's size in bytes with its copies, rounded up from measured peaks."""
    config = run.config
    task = TASKS[config.episodes](config)
    gene_count = 6 * (config.max_hidden + 1)  # a typical count for an evolved genome
    if run.hall_of_fame:  # which holds only the ancestor
        gene_count = max(gene_count, len(run.champion.genome.genes))
    genome_bytes = 800 * gene_count + 12 * task.evaluation_env_count
    episode_bytes = 200 + task.episode_frames // 3  # a level takes about 1/3 byte per frame
    bytes_by_settings = {
        "population, max_hidden or drill_count": config.population * genome_bytes,
        "level_count or max_frames": config.level_count * config.max_frames // 3,
        "updates or batch_size": task.update_count * task.update_env_count * episode_bytes,
        "learners": task.learner_count * 300 * (task.update_env_count + task.candidate_count),
        "batch_size, max_frames, max_hidden or candidates": estimate_learner_memory(task),
    }
    total = sum(bytes_by_settings.values())
    largest = max(bytes_by_settings, key=bytes_by_settings.get)  # type: ignore[arg-type]
    if total > get_memory_limit():
        raise UserError(
            f"these settings need {total / 1e9:,.1f} GB of memory; expected at most "
            f"{get_memory_limit() / 1e9:.0f} GB: lower {largest}"
        )


class CompiledFunctions:
    """Each compiled function takes a population, where the function of the same name takes one
    network. Each run compiles its own, so that edits take effect."""

    def __init__(self, task: Task) -> None:
        config = task.config
        chunk_size = int(np.clip(CHUNK_ENVS // task.evaluation_env_count, 1, CHUNK_SIZE))
        learner_chunk_size = max(1, LEARNER_CHUNK_ENVS // task.update_env_count)
        # Learners that train in parallel may use half of the limit, whatever the number of cores.
        capacity = get_memory_limit() / 2 / estimate_learner_memory(task)
        learner_count = int(np.clip(capacity, 1, task.learner_count))
        self.compute_episode_returns = game.compile_for_population(
            partial(compute_episode_returns, task), config.population, chunk_size
        )
        self.optimize_weights = game.compile_for_population(
            partial(optimize_weights, task), learner_count, learner_chunk_size
        )
        self.select_best_candidate = game.compile_for_population(
            select_best_candidate, learner_count, cpu_chunk_size=1
        )
        self.run_episodes = game.compile_for_population(
            partial(game.run_episodes, policy), config.clusters, cpu_chunk_size=1
        )
        self.print_warning_once = cache(game.print_warning)


def compile_task(config: Config) -> Task:
    """Return the task of `config`. JAX compiles a function at its first call, which takes seconds,
    so this runs a generation's steps in parallel, on one genome, and discards their results."""
    task = TASKS[config.episodes](config)
    task.compiled = CompiledFunctions(task)
    genomes = [Genome({}, {}, course=config.course)]
    empty_run = Run(config, generation=1)
    rng = np.random.default_rng(0)
    episodes = task.sample_evaluation_episodes(empty_run, rng)
    # REINFORCE takes as long to compile as the other two together, so it has one thread to itself.
    # An error is discarded here, but recurs in the first generation.
    with ThreadPoolExecutor(2) as pool:
        pool.submit(task.train_genomes, genomes, empty_run, InnovationTracker([]), rng)
        pool.submit(evaluate_genomes, genomes, episodes, task)
        pool.submit(evaluate_elites, genomes, 0, task)
    return task


def report_nonfinite_values(values: Any, name: str, task: Task) -> None:
    if not np.isfinite(values).all():  # as after an edit that divides by 0
        task.compiled.print_warning_once(
            f"{name} was not finite, and was ignored. Set JAX_DEBUG_NANS=1 to find the line."
        )


# ── 16. Runs ──────────────────────────────────────────────────────────────────────────────────────
#
# A run starts from scratch, a saved genome or a checkpoint.

TRAINED_OUTPUT_WEIGHT = 10  # the typical largest output weight of a trained genome
TRAINED_AGE = 50  # assumed for a saved genome, whose weights an early learning rate would destroy


class HistoryRow(NamedTuple):
    """A row of history.csv. Scores are mean pipes: the elites' best and mean, and the champion."""

    generation: int
    best_score: float
    mean_score: float
    champion_score: float
    champion_hidden: int
    champion_genes: int
    cluster_sizes: str
    accepted: int  # learners that kept their trained weights
    reverted: int  # learners that were rolled back


LOG_TEMPLATE = (
    "gen {generation:3}  best {best_score:4.1f}  mean {mean_score:4.1f}  "
    "champion {champion_score:4.1f}  hidden {champion_hidden}  genes {champion_genes}  "
    "sizes {cluster_sizes}  accepted {accepted}  reverted {reverted}"
)


def record_generation(
    run: Run, all_species: list[Species], hall_of_fame: list[Individual], outcomes: Outcomes
) -> Run:
    """Return `run` with the results of its current generation, and their row in its history."""
    champion = hall_of_fame[0]
    scores = [elite.score for elite in get_elites(all_species)]
    reverted_count = sum(before is after for before, after in outcomes.items())
    row = HistoryRow(
        generation=run.generation,
        best_score=max(scores),
        mean_score=sum(scores) / len(scores),
        champion_score=champion.score,
        champion_hidden=len(champion.genome.hidden),
        champion_genes=len(champion.genome.genes),
        cluster_sizes="/".join(str(len(species)) for species in all_species),
        accepted=len(outcomes) - reverted_count,
        reverted=reverted_count,
    )
    return replace(run, species=all_species, hall_of_fame=hall_of_fame, history=[*run.history, row])


def start_run(start: Config | Run, ancestor: Genome | None = None) -> Run:
    """Return a run with no history, unless `start` is already a Run. Any `ancestor` is every
    species' elite, and the champion."""
    if isinstance(start, Run):
        if ancestor:
            raise UserError("a Run already has its genomes; expected a Config with an ancestor")
        return start
    run = Run(start)
    if ancestor:
        ancestor = rescale_output_weights(normalize_input_scales(ancestor))
        elite = Individual(replace(ancestor, course=start.course), fitness=0)  # until evaluated
        species = [[elite]] * min(start.clusters, start.population)
        run = prepare_loaded_run(Run(start, species=species, hall_of_fame=[elite], age=TRAINED_AGE))
    check_memory(run)
    return run


def normalize_input_scales(genome: Genome) -> Genome:
    """Return an equivalent genome with the default input scales. The article's are unscaled."""
    inputs = {}
    factors: dict[Node, float] = {}  # which keep weight * input unchanged
    for name, default in get_default_inputs().items():
        rescaling = genome.inputs[name]
        inputs[name] = Rescaling(rescaling.offset, default.scale)
        factors[name] = rescaling.scale / default.scale
    genome = map_weights(genome, lambda gene: gene.weight * factors.get(gene.src, 1))
    return replace(genome, inputs=inputs)


def rescale_output_weights(genome: Genome) -> Genome:
    """Return an equivalent genome, since only the logit's sign determines the action. The logits
    of the article's genomes are so small that our exploration noise would dominate them."""
    magnitudes = [abs(gene.weight) for gene in genome.genes.values() if gene.dst == OUTPUT]
    max_magnitude = max(magnitudes, default=0)
    if not 0 < max_magnitude < 1:
        return genome
    factor = TRAINED_OUTPUT_WEIGHT / max_magnitude
    return map_weights(genome, lambda gene: gene.weight * (factor if gene.dst == OUTPUT else 1))


def prepare_loaded_run(run: Run) -> Run:
    """Check that loaded genomes can reproduce, and raise `max_hidden` to fit the largest."""
    max_hidden = run.config.max_hidden
    tracker = InnovationTracker(run.get_genomes())
    connections = {number: pair for pair, number in tracker.innovation_numbers.items()}
    for genome in run.get_genomes():
        max_hidden = max(max_hidden, len(genome.hidden))
        for innovation, gene in genome.genes.items():
            if connections.get(innovation) != (gene.src, gene.dst):
                raise UserError(
                    f"innovation {innovation} conflicts with another gene; "
                    "crossover requires one innovation number per connection"
                )
    return replace(run, config=replace(run.config, max_hidden=max_hidden))


def reevaluate_elites(run: Run, task: Task) -> Run:
    """Files do not store `final_states`, and the game may have been edited since the save."""

    def reevaluate_elite(elite: Individual) -> Individual:
        return evaluate_elites([elite.genome], elite.generation, task)[0]

    species = [[reevaluate_elite(elite), *others] for elite, *others in run.species]
    hall_of_fame = [reevaluate_elite(elite) for elite in run.hall_of_fame]
    return replace(run, species=species, hall_of_fame=sort_by_fitness(hall_of_fame))


# ── 17. Files ─────────────────────────────────────────────────────────────────────────────────────
#
# Genomes are saved in the article's JSON format, and a checkpoint is a Run that contains them. A
# file may have been edited, so loading validates every invariant of section 3.

VERSION = 2
MAX_NODES = 2_000
STANDARD_INPUTS = ["height", "speed", "gap", "next_height", "distance"]  # default `input_names`


def get_node_kind(node: Node) -> str:
    """Return the node's "kind" value in a genome file."""
    kinds: dict[Node, str] = {BIAS: "bias", OUTPUT: "output"}
    return "hidden" if is_hidden(node) else kinds.get(node, "input")


def serialize_genome(genome: Genome, **metadata: float) -> dict[str, Any]:
    """In a file every node has an integer ID: first the inputs, then the bias and the output."""
    node_ids = {}
    for index, node in enumerate([*genome.inputs, BIAS, OUTPUT, *genome.hidden]):
        node_ids[node] = node if is_hidden(node) else index
    nodes = []
    for node, node_id in node_ids.items():
        nodes.append(dict(id=node_id, kind=get_node_kind(node), activation=genome.hidden.get(node)))
    connections = []
    for innovation, (src, dst, weight, enabled) in genome.genes.items():
        connections.append(
            dict(
                innovation=innovation,
                src=node_ids[src],
                dst=node_ids[dst],
                weight=weight,
                enabled=enabled,
            )
        )
    return {
        "version": VERSION,
        **metadata,
        "course": genome.course,
        "input_count": len(genome.inputs),
        "output_count": 1,
        "input_names": list(genome.inputs),
        "input_offset": [rescaling.offset for rescaling in genome.inputs.values()],
        "input_scale": [rescaling.scale for rescaling in genome.inputs.values()],
        "nodes": nodes,
        "connections": connections,
    }


def parse_inputs(data: dict[str, Any]) -> dict[str, Rescaling]:
    count = parse_number(data["input_count"], int, "input_count", 1, MAX_NODES)

    def get_list(key: str, default: list[Any]) -> list[Any]:
        return parse_list(data.get(key, default), key, count)

    inputs = {}
    for name, offset, scale in zip(
        get_list("input_names", STANDARD_INPUTS[:count]),
        get_list("input_offset", [0] * count),
        get_list("input_scale", [1] * count),
        strict=True,
    ):
        parse_choice(name, get_default_inputs(), "an input, as in OBSERVATIONS,")
        inputs[name] = Rescaling(
            parse_number(offset, float, "input_offset"), parse_number(scale, float, "input_scale")
        )
    return inputs


def parse_nodes(entries: Any, inputs: Collection[str]) -> tuple[dict[int, Node], dict[Node, str]]:
    """Return the node for each ID in the file, and the activation of each hidden node."""
    parse_number(len(entries), int, "the number of nodes", 0, MAX_NODES)
    nodes: dict[int, Node] = dict(enumerate([*inputs, BIAS, OUTPUT]))
    # If OBSERVATIONS has more inputs than the file, hidden IDs are shifted to avoid collisions.
    id_offset = len(OBSERVATIONS) - len(inputs)
    hidden = {}
    for entry in entries:
        node_id = parse_number(entry["id"], int, "a node's id", 0)
        node = nodes.setdefault(node_id, node_id + id_offset)
        parse_choice(entry["kind"], [get_node_kind(node)], f"node {node_id}'s kind")
        choices = ACTIVATIONS if is_hidden(node) else [None, "add"]
        activation = parse_choice(entry.get("activation"), choices, f"node {node_id}'s activation")
        if is_hidden(node):
            hidden[node] = activation
    parse_list(entries, "nodes, with none missing or duplicated,", len(nodes))
    return nodes, hidden


def find_node(value: Any, nodes: dict[int, Node], name: str) -> Node:
    node_id = parse_number(value, int, name)
    return nodes[parse_choice(node_id, nodes, name)]


def parse_genes(entries: Any, nodes: dict[int, Node]) -> dict[int, Gene]:
    destinations = {key: node for key, node in nodes.items() if is_hidden(node) or node == OUTPUT}
    genes = {}
    for entry in parse_list(entries, "connections"):
        innovation = parse_number(entry["innovation"], int, "innovation")
        name = f"connection {innovation}'s "
        if innovation in genes:
            raise UserError(name + "innovation number is a duplicate; expected a unique one")
        genes[innovation] = Gene(
            src=find_node(entry["src"], nodes, name + "src"),
            dst=find_node(entry["dst"], destinations, name + "dst"),
            weight=parse_number(entry["weight"], float, name + "weight"),
            enabled=parse_choice(entry["enabled"], [True, False], name + "enabled"),
        )
    return genes


def check_topology(genome: Genome) -> None:
    genes = get_enabled_genes(genome)
    sort_nodes_topologically(genes)  # raises an error that lists the nodes of any cycle
    # Two genes between the same nodes share one matrix entry, which can represent only their sum.
    factors = [(gene.src, gene.dst) for gene in genes if genome.hidden.get(gene.dst) == "multiply"]
    if len(set(factors)) < len(factors):
        raise UserError("a multiply node reads one node twice; expected at most once")


def migrate_gaussians(genome: Genome) -> Genome:
    """Our version 1 defined gaussian as exp(-x*x/2). Dividing the weights by sqrt(2) matches it."""

    def migrate_weight(gene: Gene) -> float:
        is_gaussian = genome.hidden.get(gene.dst) == "gaussian"
        return gene.weight / math.sqrt(2) if is_gaussian else gene.weight

    return map_weights(genome, migrate_weight)


def parse_genome(data: Any) -> Genome:
    version = parse_number(data["version"], int, "version", 1, VERSION)
    if "nodes" not in data:
        raise UserError(
            "expected a NEAT genome, which has the key 'nodes'. A GA champion is for "
            "ga_baseline.py --replay, and a run's checkpoint is for --resume"
        )
    parse_choice(data["output_count"], [1], "output_count")
    file_inputs = parse_inputs(data)
    nodes, hidden = parse_nodes(data["nodes"], file_inputs)
    genes = parse_genes(data["connections"], nodes)
    inputs = get_default_inputs() | file_inputs  # inputs that the file lacks are added unconnected
    genome = Genome(hidden, genes, inputs, str(data.get("course", "article")))
    check_topology(genome)
    if version == 1 and "input_scale" in data:  # the article's version 1 has no `input_scale`
        genome = migrate_gaussians(genome)
    return genome


def load_genome(name: str | Path) -> Genome:
    """Load a genome file. The name "shipped" refers to the champion bundled with NEATBird."""
    if name == "shipped":
        name = game.ASSETS / "champion.json"
    return game.read_json(parse_path(name), parse_genome)


def save_genome(genome: Genome, path: str | Path) -> None:
    game.write_file(parse_path(path), json.dumps(serialize_genome(genome), indent=1))


def serialize_elite(elite: Individual) -> dict[str, Any]:
    return serialize_genome(
        elite.genome, fitness=elite.fitness, score=elite.score, generation=elite.generation
    )


def serialize_run(run: Run) -> dict[str, Any]:
    clusters = []
    for species in run.species:
        clusters.append([serialize_genome(each.genome, fitness=each.fitness) for each in species])
    return {
        "version": VERSION,
        "config": vars(run.config),
        "age": run.age,
        "hall": [serialize_elite(elite) for elite in run.hall_of_fame],
        "clusters": clusters,
        "history": [row._asdict() for row in run.history],
    }


def parse_individuals(entries: Any, course: str) -> list[Individual]:
    """Parse genomes and their metadata. A missing metadata value defaults to 0."""
    individuals = []
    for entry in entries:
        individual = Individual(
            genome=replace(parse_genome(entry), course=course),
            fitness=parse_number(entry.get("fitness", 0), float, "fitness"),
            score=parse_number(entry.get("score", 0), float, "score"),
            generation=parse_number(entry.get("generation", 0), int, "generation"),
        )
        individuals.append(individual)
    return individuals


def parse_history_row(row: Any) -> HistoryRow:
    values = []
    for name, kind in HistoryRow.__annotations__.items():
        values.append(row[name] if kind is str else parse_number(row[name], kind, name, low=0))
    # Any other character survives `strip`, and could make a spreadsheet run the text as a formula.
    if row["cluster_sizes"].strip("0123456789/"):
        raise UserError(f"cluster_sizes is {row['cluster_sizes']!r:.40}; expected sizes like 60/40")
    return HistoryRow(*values)


def parse_run(data: Any) -> Run:
    """A setting that the checkpoint lacks takes its default, and an obsolete one is ignored."""
    version = parse_number(data["version"], int, "version", 1, VERSION)
    settings = data["config"].copy()
    if version == 1:
        settings["learning_rate"] = settings.pop("rate")
    obsolete = sorted(settings.keys() - SETTINGS.keys())
    if obsolete:
        game.print_warning(f"ignoring obsolete checkpoint settings: {obsolete!r:.500}")
    config = Config(**{name: settings[name] for name in settings if name in SETTINGS})

    all_species = [parse_individuals(entries, config.course) for entries in data["clusters"]]
    hall_of_fame = parse_individuals(data["hall"], config.course)
    history = [parse_history_row(row) for row in parse_list(data["history"], "history")]
    is_started = all_species or hall_of_fame or history  # or else saved before generation 1
    if is_started and not all([hall_of_fame, all_species, *all_species]):
        raise UserError("hall, clusters or one of the clusters is empty; expected genomes in each")
    if version == 1:  # which did not sort its clusters
        all_species = sort_species(map(sort_by_fitness, all_species))
    age = parse_number(data.get("age", 0), int, "age", 0)
    return prepare_loaded_run(Run(config, len(history), all_species, hall_of_fame, age, history))


def save_run(run: Run, directory: Path) -> None:
    """Write the checkpoint first. The other files derive from it, and --resume regenerates them."""
    game.write_file(directory / "checkpoint.json", json.dumps(serialize_run(run), allow_nan=False))
    (directory / "exam.json").unlink(missing_ok=True)  # it is for an earlier champion
    if not run.history:
        return
    champion = run.champion
    game.remove_link(directory / "champions").mkdir(exist_ok=True)
    for name in (f"champions/gen-{champion.generation:03}.json", "best_genome.json"):
        game.write_file(directory / name, json.dumps(serialize_elite(champion), indent=1))
    svg = game.render_diagram_svg(build_diagram(champion.genome))
    game.write_file(directory / "best_genome.svg", svg, required=False)
    game.save_history(
        directory,
        [row._asdict() for row in run.history],
        pipes=["champion_score", "mean_score"],
        size=["champion_genes", "champion_hidden"],
    )


# ── 18. Formulas and diagrams ─────────────────────────────────────────────────────────────────────

MAX_DISPLAYED_BIRDS = 150  # the most that a window can render at the full frame rate


def format_node_name(node: Node) -> str:
    return node if isinstance(node, str) else f"h{node}"


def format_number(value: float) -> str:
    """Networks compute in float32, so use the fewest digits that identify `value` in float32."""
    return str(np.float32(value)).removesuffix(".0")


def format_genome(genome: Genome) -> str:
    """Return Python source that computes the logit from the features, given a function for each
    activation: one line to rescale each input, and then one per node, in topological order."""
    lines = []
    for name, (offset, scale) in genome.inputs.items():
        feature = f"({name} + {format_number(-offset)})" if offset else name
        lines.append(f"{name} = {format_number(scale)} * {feature}")
    genes = sorted(get_active_genes(genome).values(), key=lambda gene: gene.src == BIAS)  # last
    terms = defaultdict(list)
    for gene in genes:
        factor = "" if gene.src == BIAS else f" * {format_node_name(gene.src)}"
        terms[gene.dst].append(format_number(gene.weight) + factor)
    for node in sort_nodes_topologically(genes):
        expression = " + ".join(terms[node]) or "0"
        if genome.hidden.get(node) == "multiply":
            expression = ", ".join(terms[node]) or "1"
        if is_hidden(node):
            expression = f"{genome.hidden[node]}({expression})"
        lines.append(f"{format_node_name(node)} = {expression}")
    return "\n".join(lines).replace("+ -", "- ")


def build_diagram(genome: Genome) -> game.Diagram:
    """A hidden node's layer is the first after those of all its sources."""
    labels: dict[Any, Any] = {
        node: f"h{node} {activation}" for node, activation in genome.hidden.items()
    }
    sorter = graphlib.TopologicalSorter(dict.fromkeys(labels.values(), ()))  # no edges yet
    connections = []
    for innovation, gene in genome.genes.items():
        src = labels.get(gene.src, gene.src)  # any other node's label is its name
        dst = labels.get(gene.dst, gene.dst)
        if gene.enabled and is_hidden(gene.src) and is_hidden(gene.dst):
            sorter.add(dst, src)
        tooltip = f"innovation {innovation}: {src} to {dst}, weight {format_number(gene.weight)}"
        connections.append(game.Connection(src, dst, gene.weight, gene.enabled, tooltip))
    layers: list[Any] = [get_source_nodes()]
    sorter.prepare()
    while layer := sorter.get_ready():
        layers.append(layer)
        sorter.done(*layer)

    def compute_values(observation: game.Observation) -> dict[Any, float]:
        values = compute_node_values(genome, observation)
        return {labels.get(node, node): values[node] for node in values}

    return game.Diagram([*layers, [OUTPUT]], connections, compute_values)


def make_view(run: Run) -> tuple[Network, list[str], str, game.Diagram]:
    """For --watch. Species are recomputed each generation, so a color is a rank, not a lineage."""
    genomes = [run.champion.genome]
    groups = ["champion"]
    for rank, species in enumerate(run.species, start=1):
        quota = math.ceil(len(species) * MAX_DISPLAYED_BIRDS / run.config.population)
        for individual in species[:quota]:
            genomes.append(individual.genome)
            groups.append(f"species ranked {rank}")
    title = game.WATCH_TITLE.format(run.generation, run.champion.score)
    return stack_networks(genomes, run.config), groups, title, build_diagram(run.champion.genome)


# ── 19. Settings from text ────────────────────────────────────────────────────────────────────────
#
# A setting comes from a flag, --set, a recipe, a checkpoint or a program. All become a Config,
# which passes each field through `parse_setting`.

SETTINGS = {setting.name: setting for setting in fields(Config)}


def parse_setting(name: str, value: Any) -> Any:
    """Validate `value`, and convert it to the type of the setting `name`."""
    if name not in SETTINGS:
        raise UserError(f"unknown setting {name!r:.40}; expected one of those that --help lists")
    if name == "course":
        return parse_choice(str(value), game.COURSES, name)
    if name == "episodes":
        return parse_choice(str(value), TASKS, name)
    default = SETTINGS[name].default
    low, high = SETTINGS[name].metadata["range"]
    if name == "eval_seeds":  # `flat` iterates over one seed or many
        return tuple(
            parse_number(seed, int, name, low, high) for seed in np.array(value, object).flat
        )
    if default is None and value is None:
        return None
    kind = float if isinstance(default, float) else int
    return parse_number(value, kind, name, low, high)


def parse_assignment(text: str, prefix: str = "") -> tuple[str, Any]:
    """Parse `prefix + text` as NAME=VALUE. The value is JSON, as in --help, or else plain text.

    >>> parse_assignment("eval_seeds=[4,5]"), parse_assignment("fair", prefix="course=")
    (('eval_seeds', (4, 5)), ('course', 'fair'))
    """
    name, _, value = (prefix + text).partition("=")
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(value)
    return name, parse_setting(name, value)


def check_explicit_settings(settings: dict[str, Any], config: Config) -> None:
    """Ensure that none of the command line's `settings` is silently changed or ignored."""
    if settings.get("max_hidden", math.inf) < config.max_hidden:
        raise UserError(f"max_hidden must be at least {config.max_hidden}, the size of --genome")
    for name in TASKS[config.episodes].ignored_settings:
        if name in settings:
            game.print_warning(f"{name} has no effect with episodes={config.episodes}")
    has_random_segments = config.episodes == "drills" and config.pg_seed is None
    if "level_count" in settings and config.eval_seeds and not has_random_segments:
        game.print_warning("level_count has no effect, because eval_seeds specifies the levels")


def format_settings_help() -> str:
    lines = ["settings, with their defaults and ranges:"]
    for name, setting in SETTINGS.items():
        default = f"{name}={json.dumps(setting.default)}"
        lines.append(f"  {default:24}{setting.metadata['description']}")
        if "range" in setting.metadata:
            lines[-1] += " ({:,} to {:,})".format(*setting.metadata["range"])
    for recipe, settings in RECIPES.items():
        lines.append("\n" + textwrap.fill(f"--recipe {recipe} sets {settings}", width=100))
    return "\n".join(lines)


# ── 20. Command line ──────────────────────────────────────────────────────────────────────────────

MAX_LEVELS = 100_000  # per `evaluate` command, as are the next two limits
MAX_TOTAL_FRAMES = 1_000_000_000
MAX_MULTIPLICATIONS = 1_000_000_000_000  # every frame takes one per entry of the weight matrix


def find_latest_run() -> Path:
    checkpoints = list(game.RUNS_DIRECTORY.glob("*/checkpoint.json"))
    if not checkpoints:
        raise UserError("nothing to resume: expected --out, or a checkpoint.json under runs/")
    return max(checkpoints, key=os.path.getmtime).parent


def load_checkpoint(directory: Path, settings: dict[str, Any]) -> Run:
    """Load the run in `directory`. `settings` may change only `generations`."""
    run = game.read_json(directory / "checkpoint.json", parse_run, max_bytes=math.inf)
    for name, value in settings.items():
        if name != "generations":
            parse_choice(value, [getattr(run.config, name)], f"to resume this run, {name}")
    config = replace(run.config, **settings)
    parse_number(config.generations, int, "--generations", run.generation, game.MAX_GENERATIONS)
    return replace(run, config=config)


def run_train_command(args: argparse.Namespace) -> None:
    """Start or resume a run, save it after each generation, and evaluate it on the test set."""
    explicit_settings = dict(args.settings)
    if args.eval_seeds:
        explicit_settings["eval_seeds"] = parse_setting("eval_seeds", args.eval_seeds)
    settings = RECIPES.get(args.recipe, {}) | explicit_settings
    directory = args.out
    if args.resume:
        directory = directory or find_latest_run()
        run = load_checkpoint(directory, settings)
    else:
        ancestor = None
        if args.genome is not None:
            ancestor = load_genome(args.genome)
            settings.setdefault("course", ancestor.course)
        run = start_run(Config(**settings), ancestor)
    check_explicit_settings(explicit_settings, run.config)
    course = game.COURSES[run.config.course]
    runs = evolve(run)
    if args.watch:
        game.check_display()  # before any file is written
        runs = game.watch_generations(runs, course, policy, make_view)

    directory = directory or game.create_run_directory("neat")
    with game.lock_run_directory(directory, is_new_run=not args.resume):
        save_run(run, directory)  # regenerates any file that an interruption left stale
        command = game.format_command_line("--resume --out", directory)
        print("To resume, or to train further with a higher --generations:", command)
        for run in runs:
            save_run(run, directory)
            print(LOG_TEMPLATE.format_map(run.history[-1]._asdict()), flush=True)
        print(f"\nThe champion:\n{run.champion.genome}\n")
        game.evaluate_on_test_set(policy, run.champion.genome.network, course, directory)
    print("\nNext:", game.format_command_line("replay --genome", directory / "best_genome.json"))


def run_evaluate_command(args: argparse.Namespace) -> None:
    network = prune_genome(load_genome(args.genome)).network
    last_seed = args.seed_start + 99 if args.seed_stop is None else args.seed_stop
    parse_number(last_seed, int, "--seed-stop", args.seed_start, args.seed_start + MAX_LEVELS - 1)
    seeds = range(args.seed_start, last_seed + 1)
    frame_limit = min(MAX_TOTAL_FRAMES, MAX_MULTIPLICATIONS // network.weights.size)
    parse_number(
        len(seeds) * args.max_frames,
        int,
        "for this network, the level count times --max-frames",
        1,
        frame_limit,
    )
    course = game.find_course(args.course or network.course)
    results = game.evaluate(policy, network, course, seeds, args.max_frames)
    report = game.build_report(results, course, args.max_frames)
    print(json.dumps(report) if args.json else game.format_report(report, args.max_frames))


def run_replay_command(args: argparse.Namespace) -> None:
    genomes = {}
    for pattern in args.genome:  # Windows shells do not expand globs such as *.json
        matches = [] if os.path.exists(pattern) else glob.glob(os.path.expanduser(pattern))
        for name in sorted(matches) or [pattern]:
            genomes[name] = load_genome(name)
    controllers = {
        name: game.autopilot(policy, prune_genome(genomes[name]).network) for name in genomes
    }
    diagrams = list(map(build_diagram, genomes.values()))
    collide = game.has_mask_collision if args.collision == "mask" else game.has_box_collision
    game.replay(controllers, args.course, args.seed, args.max_frames, args.gif, collide, diagrams)


def run_draw_command(args: argparse.Namespace) -> None:
    parse_choice(args.output.suffix.lower(), [".svg"], "the extension of --output")
    game.write_file(args.output, game.render_diagram_svg(build_diagram(load_genome(args.genome))))
    print(f"Wrote {args.output}")


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    # `--seed 1` is short for `--set seed=1`, so all of these append to one list.
    for name in ("generations", "seed", "population", "course", "max_frames", "pg_seed"):
        add(
            "--" + name.replace("_", "-"),
            type=partial(parse_assignment, prefix=f"{name}="),
            dest="settings",
            action="append",
            metavar="X",
            help=SETTINGS[name].metadata["description"],
        )
    add("--eval-seeds", nargs="+", help="selection levels")
    add(
        "--set",
        type=parse_assignment,
        dest="settings",
        action="extend",
        nargs="+",
        metavar="NAME=VALUE",
        help="see below",
    )
    add("--recipe", choices=RECIPES, help="preset of settings, which other flags override")
    add("--out", type=parse_path, help="run directory (default: a new one in runs/)")
    add("--watch", action="store_true", help="show each generation in a window")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="resume the run in --out, or the latest")
    add("--genome", help='initial genome: a file, or "shipped"')


def add_level_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--course", choices=game.COURSES, help="default: the genome's course")
    parse_frames = partial(game.parse_integer, low=1, high=game.MAX_FRAMES)
    parser.add_argument(
        "--max-frames", type=parse_frames, default=game.TEST_FRAMES, help="default: %(default)s"
    )


def build_parser() -> argparse.ArgumentParser:
    parser = game.make_parser(
        description="Train a Flappy Bird policy with Backprop NEAT.", epilog=format_settings_help()
    )
    parser.set_defaults(run_command=run_train_command, settings=[])
    add_training_flags(parser)
    commands = parser.add_subparsers(title="commands", dest="name", parser_class=game.make_parser)
    genome_help = 'a genome file, or "shipped" (default)'

    evaluate = commands.add_parser("evaluate", help="compare a genome's score with perfect play")
    evaluate.set_defaults(run_command=run_evaluate_command)
    add_level_flags(evaluate)
    add = evaluate.add_argument
    add("--genome", default="shipped", help=genome_help)
    add("--seed-start", type=game.parse_integer, default=game.TEST_SEEDS.start, help="first level")
    add("--seed-stop", type=game.parse_integer, help="last level (default: the first + 99)")
    add("--json", action="store_true", help="print every level's result as JSON")

    replay = commands.add_parser("replay", help="show genomes on a level, with a network diagram")
    replay.set_defaults(run_command=run_replay_command)
    add_level_flags(replay)
    add = replay.add_argument
    add("--genome", nargs="+", default=["shipped"], help=genome_help)
    add("--seed", type=game.parse_integer, default=0, help="the level (default: 0)")
    add("--collision", choices=("box", "mask"), help="bounding boxes or per-pixel")
    add("--gif", help="write a GIF to this file, with no window")

    draw = commands.add_parser("draw", help="draw a genome's network")
    draw.set_defaults(run_command=run_draw_command)
    draw.add_argument("--genome", default="shipped", help=genome_help)
    draw.add_argument("--output", type=parse_path, required=True, help="an .svg file")
    return parser


@game.wrap_command()
def main() -> None:
    args = build_parser().parse_args()
    if args.name and args.name != sys.argv[1]:  # `argparse` would ignore the earlier flags
        raise UserError(f"command {args.name!r} must come before its flags")
    args.run_command(args)


if __name__ == "__main__":
    main()
