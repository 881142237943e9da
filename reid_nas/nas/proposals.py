"""Which network to try next: small changes to the best that are known, ranked by the predictor."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from reid_nas.arch import Architecture
from reid_nas.nas.costs import CostModel, Costs
from reid_nas.nas.predictor import Predictor
from reid_nas.nas.survey import Surveyed
from reid_nas.runs.rounds import are_within
from reid_nas.spec.space import Genome, ShapeSpace, distance
from reid_nas.system.errors import InputError

_PARENTS, _CHILDREN, _GENERATIONS = 5, 40, 2
_MOST_TIMINGS, _MOST_GENERATIONS_TO_SHRINK = 8, 40
_NEAR_THE_LIMIT, _MOST_STRIDES, _STRIDES_TO_FORGET = 0.75, 1000, 150


class Proposal(NamedTuple):
    arch: Architecture
    origin: str
    costs: Costs


def random_genome(space: ShapeSpace, rng: np.random.Generator) -> Genome:
    return {gene: options[int(rng.integers(len(options)))] for gene, options in space.genes().items()}


def changed(genome: Genome, space: ShapeSpace, rng: np.random.Generator) -> Genome:
    """One to three genes each take a nearby option. A change to a cell may reach the whole stage."""
    genes, child = space.genes(), dict(genome)

    def is_expressed(gene: str) -> bool:
        stage, _, rest = gene.partition(".")
        cell = int(rest.partition(".")[0].removeprefix("cell")) if rest.startswith("cell") else 1
        return rest == "depth" or child.get(f"{stage}.depth", 1) >= cell

    for _ in range(rng.integers(1, 4)):
        if not (
            open_genes := [gene for gene, options in genes.items() if len(options) > 1 and is_expressed(gene)]
        ):
            break
        gene = open_genes[rng.integers(len(open_genes))]
        others = [option for option in genes[gene] if option != child[gene]] or list(genes[gene])
        nearness = np.array(
            [1 / distance(option, child[gene]) ** 2 if option != child[gene] else 1 for option in others]
        )
        child[gene] = others[rng.choice(len(others), p=nearness / nearness.sum())]
        stage, part = gene.split(".")[0], gene.split(".")[-1]
        if ".cell" in gene and rng.random() < 0.5:
            alike = (name for name in genes if name.startswith(f"{stage}.") and name.endswith(f".{part}"))
            child |= {name: child[gene] for name in alike if child[gene] in genes[name]}
    return child


def even_draws(
    space: ShapeSpace, shortfall: Callable[[Genome], float], rng: np.random.Generator
) -> Iterator[Genome]:
    """From the genomes with no shortfall, which under a tight limit are too rare to be hit blindly.

    A Metropolis walk: each stride draws a few genes anew, and is taken back if it leads further away.
    """
    genome, names = random_genome(space, rng), list(space.genes())
    names = [name for name, options in space.genes().items() if len(options) > 1] or names
    short, strides_within = shortfall(genome), 0
    for _ in range(_MOST_STRIDES):
        fresh = random_genome(space, rng)
        moved = {**genome, **{name: fresh[name] for name in rng.choice(names, rng.geometric(0.4)).tolist()}}
        if (moved_short := shortfall(moved)) <= short:
            genome, short = moved, moved_short
        strides_within += not short
        if not short and strides_within % _STRIDES_TO_FORGET == 0:
            yield genome
            short = shortfall(genome)  # which may have been measured meanwhile


class Proposer:
    def __init__(self, space: ShapeSpace, survey: Sequence[Surveyed]):
        self.predictor, self.costs, self._space = Predictor(survey), CostModel(survey), space
        self._surveyed = [space.nearest(row.arch) for row in survey]
        self.start_from(())

    def start_from(self, trained: Iterable[Architecture]) -> None:
        """Forgets what was bred and never trained, of which a resumed search would know nothing."""
        self._origins: dict[Architecture, str] = {}
        self._genomes: dict[Architecture, Genome] = {}
        self._add(self._surveyed, "survey")
        self._add(map(self._space.nearest, trained), "change")

    def _add(self, genomes: Iterable[Genome], origin: str) -> None:
        for genome in genomes:
            with suppress(InputError):  # options that cannot go together, such as no stage at all
                arch = self._space.build(genome)
                self._origins.setdefault(arch, origin)
                self._genomes.setdefault(arch, genome)

    def supernet_of(self, arch: Architecture) -> Architecture:
        return self._space.supernet(self._space.nearest(arch))

    def _excess(self, arch: Architecture, limits: Mapping[str, float]) -> float:
        """Over the limit that it breaks most; at most 1 within them all."""
        try:
            costs = self.costs.guessed(arch)
        except (InputError, RuntimeError):  # too little is left of the image
            return math.inf
        return max((costs[key] / limit for key, limit in limits.items()), default=0.0)

    def _best_within(
        self, limits: Mapping[str, float], count: int, archs: Iterable[Architecture]
    ) -> list[Architecture]:
        """Costs are traced only as far down the ranking as is needed."""
        pool, found = list(archs), list[Architecture]()
        for place in np.argsort(-self.predictor.predict(pool), kind="stable") if pool else ():
            if len(found) < count and self._excess(pool[place], limits) <= 1:
                found.append(pool[place])
        return found

    def _breed(self, limits: Mapping[str, float], rng: np.random.Generator) -> None:
        """Where nothing known is within the limits, the cheapest are bred until something is."""
        self._add((random_genome(self._space, rng) for _ in range(_CHILDREN * (not self._genomes))), "random")
        generations = 0
        for _ in range(_MOST_GENERATIONS_TO_SHRINK):
            parents = self._best_within(limits, _PARENTS, self._genomes)
            generations += bool(parents)
            if generations > _GENERATIONS or not self._genomes:
                break
            parents = parents or sorted(self._genomes, key=lambda arch: self._excess(arch, limits))[:_PARENTS]
            genomes = [self._genomes[parents[n % len(parents)]] for n in range(_CHILDREN)]
            self._add((changed(genome, self._space, rng) for genome in genomes), "change")

    def first_within(self, limits: Mapping[str, float], archs: Iterable[Architecture]) -> Proposal | None:
        """The first that is within the limits when it is measured whole."""
        timings = 0
        for arch in archs:
            if timings < _MOST_TIMINGS and self._excess(arch, limits) <= 1:
                with suppress(InputError):
                    timings += 1
                    if are_within(costs := self.costs.measured(arch), limits):
                        return Proposal(arch, self._origins.get(arch, "change"), costs)
        return None

    def propose(
        self, limits: Mapping[str, float], tried: Collection[Architecture], rng: np.random.Generator
    ) -> Proposal | None:
        for _ in range(2):  # the timings of a first attempt correct the guesses of the second
            self._breed(limits, rng)
            pool = [arch for arch in self._genomes if arch not in tried]
            order = np.argsort(-self.predictor.predict(pool), kind="stable") if pool else ()
            if proposal := self.first_within(limits, (pool[place] for place in order)):
                return proposal
        return None

    def least(self, key: str) -> float:
        """The lowest cost of this kind among the networks that have been considered."""
        return min((self._excess(arch, {key: 1}) for arch in self._genomes), default=math.inf)

    def random_within(self, limits: Mapping[str, float], rng: np.random.Generator) -> Proposal | None:
        """A rival drawn evenly from the networks that use most of what the limits allow."""

        def shortfall(genome: Genome) -> float:
            try:
                excess = self._excess(self._space.build(genome), limits)
            except InputError:
                return math.inf
            return max(0, excess - 1, _NEAR_THE_LIMIT - excess)

        drawn = map(self._space.build, even_draws(self._space, shortfall, rng))
        for _ in range(_MOST_TIMINGS):
            proposal = self.first_within(limits, islice(drawn, 1))
            # The guess may have been too high, and a rival far below the limits would be a weak one.
            if proposal and self._excess(proposal.arch, limits) >= _NEAR_THE_LIMIT:
                return proposal
        return None
