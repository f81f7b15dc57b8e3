"""Verifying, before a sweep resumes, that the user's code still behaves as it did.

The probes of every scenario must match the stored ones, and some stored fits are repeated.
"""

import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel.errors import InputError
from jaxsel.runtime.method_protocol import FitStatus
from jaxsel.sweeps.fingerprint import Fingerprint
from jaxsel.sweeps.pools import AbstractPool
from jaxsel.sweeps.probes import PROBED_REPLICATES, Probes, are_close, compute_probes
from jaxsel.sweeps.sizing import Resources, choose_batch_size
from jaxsel.sweeps.store import Store
from jaxsel.sweeps.study import GENERATOR_LABEL, Scenario, Study, label_method, label_metric
from jaxsel.sweeps.task import Case, Row, Task, describe_error
from jaxsel.sweeps.worker import run_task

# Each method is refitted at least once, and then within this fraction of its stored fits' time.
REFIT_TIME_FRACTION = 0.05
MIN_REFIT_SECONDS, MAX_REFIT_SECONDS = 1.0, 60.0
MAX_REFITS_PER_METHOD = 32


class Refit(NamedTuple):
    """The row of a repeated fit, and the processes that computed it."""

    row: Row
    workers: list[dict[str, Any]]


@dataclass(frozen=True)
class Verifier:
    """Runs a study's code on the pool, and compares the results with the stored ones."""

    study: Study
    fingerprints: dict[str, Fingerprint | None]
    store: Store
    pool: AbstractPool
    resources: Resources
    device: Any

    def verify(self, new_scenarios: Sequence[Scenario]) -> dict[str, Probes]:
        """Raise if results would differ from the stored ones. Return the probes, by scenario."""
        if not any(self.fingerprints.values()):
            return {}
        rows = self.store.read_rows()
        rows = rows[rows["status"] != FitStatus.FAILED]
        # The summary also pools the stored scenarios that this run's grid omits.
        known = {scenario.name: scenario for scenario in self.study.scenarios}
        scenarios = {
            name: known.get(name) or self.study.create_scenario(json.loads(name))
            for name in sorted({*rows["scenario"], *(scenario.name for scenario in new_scenarios)})
        }
        probes = self._verify_probes(scenarios)
        if len(rows):
            self._verify_fits(rows, scenarios, probes)
        return probes

    def _verify_probes(self, scenarios: dict[str, Scenario]) -> dict[str, Probes]:
        study = self.study
        has_probes = (
            callable(study.generator) or study.user_metrics or study.options_with_user_parts
        )
        if not (has_probes and scenarios):
            return {}
        # The first scenario is probed twice, to find what does not repeat even within one run.
        tasks = [
            Task(
                study,
                [Case(scenario, index) for index in range(PROBED_REPLICATES)],
                [],
                self.device,
                self.resources.dtype,
            )
            for scenario in (*scenarios.values(), next(iter(scenarios.values())))
        ]
        results = [
            ({}, [describe_error(error)]) if (error := future.exception()) else future.result()
            for future in self.pool.run_all(compute_probes, tasks, self.resources)
        ]
        irreproducible = set(_find_changed_parts(results[0][0], results.pop()[0]))
        if GENERATOR_LABEL in irreproducible:
            raise InputError(
                "The generator gave two different data sets for one replicate, so the sweep could "
                "not be reproduced or resumed. Draw all random numbers from its argument `rng`."
            )
        probes_by_scenario = {}
        for name, (probes, errors) in zip(scenarios, results, strict=True):
            stored = self.store.manifest.get("probes", {}).get(name, {})
            if stored.get(GENERATOR_LABEL, {}).keys() - probes.get(GENERATOR_LABEL, {}).keys():
                raise self._create_error(f"the generator now fails for {name} with {errors[0]}")
            probes = {label: x for label, x in probes.items() if label not in irreproducible}
            for label in _find_changed_parts(stored, probes):
                raise self._create_error(f"{label} gives other results for {name}")
            probes_by_scenario[name] = probes
        return probes_by_scenario

    def _verify_fits(
        self, rows: pd.DataFrame, scenarios: dict[str, Scenario], probes: dict[str, Probes]
    ) -> None:
        study, stored_digests = self.study, self.store.manifest["study"]["code"]
        # Format 1 has no digests or probes that can be compared, so only refits can verify it.
        unrecorded = {
            x for x, code in self.fingerprints.items() if code and x not in stored_digests
        }
        shared_labels = {GENERATOR_LABEL, *map(label_metric, study.user_metrics)}
        is_unrecorded = not unrecorded.isdisjoint(shared_labels)
        has_unprobed_metric = any(
            label_metric(metric) not in scenario_probes
            for metric in study.user_metrics
            for scenario_probes in probes.values()
        )
        samples = {
            name: _sample_fits(rows[rows["method"] == name])
            for name in study.resolved_methods
            if is_unrecorded
            or has_unprobed_metric
            or label_method(name) in unrecorded
            or name in study.user_methods
        }
        if is_unrecorded and not any(samples.values()):
            raise self._create_error("it has none of these methods, which are needed to verify it")
        for name, stored_rows in samples.items():
            is_strict = is_unrecorded or label_method(name) in unrecorded
            self._verify_method(name, stored_rows, scenarios, is_strict=is_strict)

    def _verify_method(
        self,
        method: str,
        stored_rows: list[Row],
        scenarios: dict[str, Scenario],
        *,
        is_strict: bool,
    ) -> None:
        refits = self._refit_rows(stored_rows, scenarios)
        changes = [
            (column, refit.row)
            for stored_row, refit in zip(stored_rows, refits, strict=True)
            for column in self._find_changed_columns(stored_row, refit.row)
            if is_strict or self._is_comparable(stored_row, refit)
        ]
        if not changes:
            return
        # A second refit distinguishes changed code from code that ignores `rng` or measures time.
        irreproducible = {
            column
            for first, second in zip(refits, self._refit_rows(stored_rows, scenarios), strict=True)
            for column in self._find_changed_columns(first.row, second.row)
        }
        for column, row in changes:
            if is_strict or not irreproducible & {column, "selected"}:
                description = f"gives another value of {column!r}"
                if row["status"] == FitStatus.FAILED:
                    description = f"fails with {row['message']}"
                raise self._create_error(
                    f"{label_method(method)}, scored by these metrics, now {description} on "
                    f"replicate {row['replicate']} of {row['scenario']}"
                )
        warnings.warn(
            f"Method {method!r} gives other results each time on the same replicate, so only its "
            "source code was verified before resuming. Draw all random numbers from `rng`.",
            stacklevel=5,
        )

    def _find_changed_columns(self, first: Row, second: Row) -> list[str]:
        if FitStatus.FAILED in (first["status"], second["status"]):
            return [] if first["status"] == second["status"] else ["status"]
        changed = ["selected"] if list(first["selected"]) != list(second["selected"]) else []
        return changed + [
            x for x in self.study.resolved_metrics if not are_close([first[x]], [second[x]])
        ]

    def _is_comparable(self, stored: Row, refit: Refit) -> bool:
        """Tell whether equality is expected: MCMC amplifies another machine's rounding errors."""
        old_details, new_details = stored["details"] or {}, refit.row.get("details") or {}
        names = old_details.keys() & new_details.keys()
        if not are_close([old_details[x] for x in names], [new_details[x] for x in names]):
            return False
        fingerprint = self.fingerprints[label_method(stored["method"])]
        if fingerprint is not None and not fingerprint.uses_jax:
            return True
        workers = (worker for run in self.store.manifest["runs"] for worker in run["workers"])
        machines = {(x["host"], x["kind"]) for x in (*workers, *refit.workers)}
        return len(machines) == 1

    def _refit_rows(self, rows: list[Row], scenarios: dict[str, Scenario]) -> list[Refit]:
        """Repeat the fits of stored rows. One that kills its worker gives a failed row."""
        tasks = [self._create_refit_task(row, scenarios[row["scenario"]]) for row in rows]
        futures = self.pool.run_all(run_task, tasks, self.resources)
        return [
            Refit(task.create_failed_rows(error)[0], [])
            if (error := future.exception())
            else Refit(future.result().rows[0], future.result().workers)
            for task, future in zip(tasks, futures, strict=True)
        ]

    def _create_refit_task(self, row: Row, scenario: Scenario) -> Task:
        size = choose_batch_size(self.study, scenario, [row["method"]], self.resources, 1)
        return Task(
            self.study,
            cases=[Case(scenario, int(row["replicate"]))],
            methods=[row["method"]],
            device=self.device,
            dtype=self.resources.dtype,
            required_bytes=size.batch_bytes,
        )

    def _create_error(self, difference: str) -> InputError:
        return InputError(
            f"{self.store.directory} holds a different study: {difference}. Its code has "
            "changed, or a value, file or library that it uses. Undo the change, or use another "
            "directory."
        )


def _find_changed_parts(first: Probes, second: Probes) -> Iterator[str]:
    for label in sorted(
        first.keys() & second.keys(), key=lambda label: (label != GENERATOR_LABEL, label)
    ):
        cases = first[label].keys() & second[label].keys()
        if not all(are_close(first[label][case], second[label][case]) for case in cases):
            yield label


def _sample_fits(rows: pd.DataFrame) -> list[Row]:
    """Choose stored fits of one method, round-robin over scenarios, within the time limit."""
    budget = np.clip(
        REFIT_TIME_FRACTION * rows["seconds"].sum(), MIN_REFIT_SECONDS, MAX_REFIT_SECONDS
    )
    rows = rows.sort_values(["scenario", "replicate"]).sample(frac=1, random_state=0)
    ranks = rows.groupby("scenario").cumcount().to_numpy()
    rows = rows.iloc[np.argsort(ranks, kind="stable")[:MAX_REFITS_PER_METHOD]]
    count = max(1, int((rows["seconds"].cumsum() <= budget).sum()))
    return rows.iloc[:count].to_dict("records")
