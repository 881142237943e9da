"""The search by trials: propose a round of networks, train them side by side, learn from their scores."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import torch

from reid_nas.arch import Architecture
from reid_nas.data.dataset import Dataset
from reid_nas.data.training_set import TrainingSet
from reid_nas.export.latency import contradicts, discard_table, fresh_latency_ms, latency_ms
from reid_nas.models.choices import gumbel_noise
from reid_nas.models.file import load_model
from reid_nas.models.shapes import prune_attention
from reid_nas.nas.costs import reference_network, target_of
from reid_nas.nas.proposals import Proposal, Proposer
from reid_nas.nas.survey import Surveyed, read_survey, write_survey
from reid_nas.nas.workers import Task, Workers
from reid_nas.run_folder import RunFolder
from reid_nas.runs.rounds import Entry, Round, Rounds, best_within, scored
from reid_nas.spec.budget import FEWEST_TRIALS_FOR_A_SUPERNET, TRIAL_STEPS
from reid_nas.spec.plan import Plan, Recipe, TrialsPlan
from reid_nas.spec.space import without_idle_cells
from reid_nas.system.errors import InputError, RunError
from reid_nas.system.hardware import using_threads
from reid_nas.system.progress import log
from reid_nas.training.cuda_graph import PLAIN_STEPS
from reid_nas.training.runtime import Runtime
from reid_nas.training.trainer import Trainer
from reid_nas.training.trial import Trial, first_network

_SHARES_OF_THE_LIMIT = (1, 1, 1, 0.7, 1, 1, 1, 0.5)
"""In turn. The trials below the limit give the front its quicker end."""
_UNLIMITED_RANGE = (0.25, 4.0)
"""Of `market_10min`'s latency, over which a search with no limit spreads its trials."""
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_SUPERNET_STEP_COST, _SUPERNET_PATHS = 3, 200
_SHARE_IN_TRAINING = 0.8
"""Of a round. The rest goes to proposing, decoding and validating."""
_ALL_TOO_SLOW = (
    "When timed again, no trial is within the limits. `front` and `derive` still give them; "
    "to search by the new timings, choose another --out."
)


def search_trials(plan: Plan, sources: Sequence[Dataset], runtime: Runtime, folder: RunFolder) -> None:
    """Leaves `arch.json`, a survey of the trials, and last of all `search.json`."""
    assert plan.trials is not None
    dist_env, search = runtime.dist_env, _Search(plan, plan.trials, sources, runtime, folder)
    with Workers(plan.trials.workers, runtime.device) as workers:
        while tasks := dist_env.on_rank0(search.begin_round):
            errors = dist_env.gather(workers.run(tasks[dist_env.share(len(tasks))]))
            dist_env.on_rank0(partial(search.end_round, [error for own in errors for error in own]))
    dist_env.on_rank0(search.conclude)


def _arch_of(entry: Entry) -> Architecture:
    return Architecture.model_validate(entry["arch"])


class _Search:
    """Rank 0's part. All that it decides is in `rounds.json`, so a killed search goes on as it was."""

    def __init__(
        self, plan: Plan, own: TrialsPlan, sources: Sequence[Dataset], runtime: Runtime, folder: RunFolder
    ):
        self._plan = plan
        self._own = own
        self._sources = sources
        self._runtime = runtime
        self._folder = folder
        self._width, self._since = own.workers * runtime.dist_env.size, time.monotonic()

    @cached_property
    def _proposer(self) -> Proposer:
        log.info("Ranking networks by the survey, and timing the best of them on this machine.")
        return Proposer(self._own.space, read_survey(self._own.survey))

    @cached_property
    def _record(self) -> Rounds:
        if stored := self._folder.rounds.read():
            return stored
        own, steps, count = self._own, self._own.trial_steps, self._own.trials
        if steps is None or count is None:
            assert own.minutes is not None
            affordable = _SHARE_IN_TRAINING * 60 * own.minutes / self._seconds_per_step()
            steps = steps or max(1, min(TRIAL_STEPS, int(affordable / math.ceil((count or 1) / self._width))))
            count = count or self._width * int(affordable / steps)
        has_room = count >= FEWEST_TRIALS_FOR_A_SUPERNET and count > self._width
        return {
            "trial_steps": steps,
            "supernet": own.supernet is not None and has_room,
            "rounds": [],
            "timed": [],
        }

    def _seconds_per_step(self) -> float:
        """Of the first proposal, over the sizes of image that a trial passes through."""
        arch, runtime = self._first_proposal.arch, Runtime(self._runtime.device)
        data = TrainingSet.join(self._sources, target_of(arch).size)
        network = first_network(Trial(arch, self._own.recipe, self._plan.seed), data.num_identities)[0]
        trainer = Trainer(network.to(runtime.device), data, self._own.recipe, runtime, 0)
        moments = (0.1, 0.3, 0.5, 0.7, 0.9)
        seconds, repeats = [], 2 + PLAIN_STEPS * trainer.is_recorded
        with using_threads(max(1, torch.get_num_threads() // self._own.workers)), torch.random.fork_rng([]):
            for step, progress in enumerate(np.repeat(moments, repeats).tolist()):
                start = time.monotonic()
                float(trainer.take_step(step, progress, progress)["loss"])
                seconds.append(time.monotonic() - start)
        return float(np.mean(seconds[repeats - 1 :: repeats]))

    @cached_property
    def _first_proposal(self) -> Proposal:
        limits = self._limits_of(0)
        if proposal := self._proposer.propose(limits, (), np.random.default_rng([self._plan.seed, 0])):
            return proposal
        least = ", ".join(f"{key} {self._proposer.least(key):.4g}" for key in limits)
        raise InputError(
            f"No network in the space was found within the limits; the smallest values met are: {least}. "
            "Raise the limits, or add smaller options to model.space."
        )

    def _limits_of(self, number: int) -> dict[str, float]:
        if self._own.limits:
            share = _SHARES_OF_THE_LIMIT[number % len(_SHARES_OF_THE_LIMIT)]
            return {key: share * limit for key, limit in self._own.limits.items()}
        (low, high), place = _UNLIMITED_RANGE, (0.5 + number * _GOLDEN_RATIO) % 1
        unit = self._proposer.costs.guessed(reference_network())["latency_ms"]
        return {"latency_ms": unit * low * (high / low) ** place}

    def _entries(self) -> list[Entry]:
        return [entry for one in self._record["rounds"] for entry in one["entries"]]

    def _room(self) -> int:
        """How many trials the next round may have."""
        rounds = self._record["rounds"]
        if self._own.trials is not None:
            return min(self._width, self._own.trials - len(self._entries()))
        spent = sum(one["seconds"] for one in rounds)
        return self._width * (not rounds or spent * (1 + 1 / len(rounds)) <= 60 * (self._own.minutes or 0))

    def begin_round(self) -> list[Task]:
        """Empty once the search is over."""
        rounds = self._record["rounds"]
        if not rounds or rounds[-1]["finished"]:
            first = len(self._entries()) + 1
            entries: list[Entry] = [
                {
                    "name": f"trial-{number:03}",
                    "origin": origin,
                    "arch": arch.model_dump(mode="json"),
                    "costs": costs,
                }
                for number, (arch, origin, costs) in enumerate(self._propose(self._room()), first)
            ]
            if not entries:
                if self._room() > 0:
                    log.warning("The search ends early: it finds no untried network within the limits.")
                return []
            rounds.append({"entries": entries, "seconds": self._lap(), "finished": False})
            self._record["timed"] = [
                arch.model_dump(mode="json", exclude_defaults=True) for arch in self._proposer.costs.timed
            ]
            self._folder.rounds.write(self._record)
        log.info(f"Round {len(rounds)}, of {self._record['trial_steps']:,} steps for each network.")
        return [self._task(entry) for entry in rounds[-1]["entries"]]

    def _propose(self, count: int) -> list[Proposal]:
        if count < 1:
            return []
        done, tried = scored(self._record), [_arch_of(entry) for entry in self._entries()]
        self._proposer.start_from(map(_arch_of, done))
        for timed in self._record["timed"]:
            self._proposer.costs.measured(Architecture.model_validate(timed))
        self._proposer.predictor.learn(
            [_arch_of(entry) for entry in done],
            [entry["val_mAP"] for entry in done],
            self._record["trial_steps"],
        )
        proposals = list(self._for_the_supernet(tried)) if tried else [self._first_proposal]
        for number in range(len(tried) + len(proposals), len(tried) + count):
            rng = np.random.default_rng([self._plan.seed, number])
            taken = {*tried, *(one.arch for one in proposals)}
            for limits in (self._limits_of(number), self._own.limits):
                if proposal := self._proposer.propose(limits, taken, rng):
                    proposals.append(proposal)
                    break
        return proposals

    def _for_the_supernet(self, tried: Sequence[Architecture]) -> Iterator[Proposal]:
        """First a supernet in the best shape so far, and in the round after it, its most probable path."""
        supernets = [entry for entry in self._entries() if entry["origin"] == "supernet"]
        if (
            self._record["supernet"]
            and not supernets
            and (best := best_within(self._record, self._own.limits))
        ):
            arch = _arch_of(best)
            space = prune_attention(self._proposer.supernet_of(arch), target_of(arch).size)
            if space.choices():
                yield Proposal(space, "supernet", {})
        elif (
            supernets and "val_mAP" in supernets[0] and supernets[0] in self._record["rounds"][-1]["entries"]
        ):
            supernet = load_model(self._folder.trial_folder(supernets[0]["name"]).model_file)[0]
            choices, generator = supernet.choices, torch.Generator().manual_seed(self._plan.seed)
            assert choices is not None
            # From the favourite outwards, since the limits may rule that out.
            noises = (
                n / _SUPERNET_PATHS * gumbel_noise(len(choices.logits), generator)
                for n in range(_SUPERNET_PATHS)
            )
            paths = (without_idle_cells(supernet.arch.derive(choices.path(noise=noise))) for noise in noises)
            if found := self._proposer.first_within(
                self._own.limits, (path for path in paths if path not in tried)
            ):
                yield found._replace(origin="supernet's path")

    def _task(self, entry: Entry) -> Task:
        recipe: Recipe = self._own.recipe
        steps = self._record["trial_steps"]
        if entry["origin"] == "supernet" and self._own.supernet:
            recipe, steps = self._own.supernet, max(1, steps // _SUPERNET_STEP_COST)
        recipe = recipe.model_copy(update={"steps": steps, "epochs": None, "minutes": None})
        arch, folder = _arch_of(entry), self._folder.trial_folder(entry["name"])
        folder.path.mkdir(parents=True, exist_ok=True)
        arch.save(folder.arch_file)
        return Task(Trial(arch, recipe, self._plan.seed), self._sources, self._plan.identities, folder)

    def _lap(self) -> float:
        before, self._since = self._since, time.monotonic()
        return self._since - before

    def end_round(self, errors: Sequence[str | None]) -> None:
        latest: Round = self._record["rounds"][-1]
        seconds = [self._lap()]
        for entry, error in zip(latest["entries"], errors, strict=True):
            if result := self._folder.trial_folder(entry["name"]).trial.read():
                entry["val_mAP"] = result["validation"]["mAP"]
                entry["val_rank1"] = result["validation"]["rank1"]
                seconds.append(result["seconds"])  # which counts the time before an interruption
                if entry["origin"] != "supernet":
                    log.info(
                        f"{entry['name']}: {entry['val_mAP']:.1%} validation mAP "
                        f"at {entry['costs']['latency_ms']:.2f} ms"
                    )
            else:
                entry["error"] = str(error)
                log.warning(f"{entry['name']} failed, and the search goes on: {error}")
        latest["seconds"], latest["finished"] = latest["seconds"] + max(seconds), True
        self._save()

    def _save(self) -> None:
        self._folder.rounds.write(self._record)
        unit, steps = latency_ms(target_of(reference_network())), self._record["trial_steps"]
        rows = (
            Surveyed(
                val_mAP=entry["val_mAP"],
                steps=steps,
                seed=self._plan.seed,
                latency=entry["costs"]["latency_ms"] / unit,
                arch=_arch_of(entry),
            )
            for entry in scored(self._record)
        )
        write_survey(rows, self._folder.survey_file)

    def _confirmed(self, winner: Entry) -> Entry:
        """Timed once more. If that contradicts the table, every trial is, and the choice is made again."""
        stored, measured = winner["costs"]["latency_ms"], fresh_latency_ms(target_of(_arch_of(winner)))
        if not contradicts(stored, measured):
            return winner
        discard_table(stored, measured)
        for entry in scored(self._record):
            entry["costs"]["latency_ms"] = latency_ms(target_of(_arch_of(entry)))
        self._save()
        if (best := best_within(self._record, self._own.limits)) is None:
            raise RunError(_ALL_TOO_SLOW)
        return best

    def conclude(self) -> None:
        record, limits = self._record, self._own.limits
        failed = [
            f"{entry['name']} failed: {entry['error']}" for entry in self._entries() if "error" in entry
        ]
        if (winner := best_within(record, limits)) is None:
            if scored(record):
                raise RunError(_ALL_TOO_SLOW)
            self._folder.rounds.path.unlink()  # so that the same command tries again
            raise RunError(f"No trial ended well. {failed[0]}")
        winner, short = self._confirmed(winner), []
        if record["trial_steps"] < TRIAL_STEPS // 2:
            short = [
                f"Trials of {record['trial_steps']} steps rank networks poorly, so the survey has "
                "mostly decided. Search for longer."
            ]
            log.warning(short[0])
        costs, steps = winner["costs"], record["trial_steps"] * len(scored(record))
        images = sum(len(source.train) for source in self._sources)
        arch = _arch_of(winner)
        if self._own.space.input == (reference_network().input,) and not arch.stem.is_whole_model:
            arch = arch.model_copy(update={"input": None})  # it was not chosen, so a later preset may set it
        arch.save(self._folder.arch_file)
        self._folder.search.write(
            {
                "steps": steps,
                "epochs": steps * self._own.recipe.batch_size / images,
                "seconds": sum(one["seconds"] for one in record["rounds"]),
                "params": int(costs["params"]),
                "macs": int(costs["macs"]),
                "picks": {},
                "probabilities": {},
                "near_ties": [],
                "warnings": failed + short,
                "limits": {
                    f"search.max_{key}": {"limit": limit, "measured": costs[key]}
                    for key, limit in limits.items()
                    if key != "training_seconds"
                },
                "winner": winner["name"],
                "val_mAP": winner["val_mAP"],
                "latency_ms": costs["latency_ms"],
                "trials": len(self._entries()),
            }
        )
