"""Which of a task's methods share a batch, and which run side by side."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from jaxsel.sweeps.study import Study


def plan_threads(
    study: Study, methods: Sequence[str], is_accelerator: bool
) -> list[list[list[str]]]:
    """Return, for each thread, the groups of methods that it runs in turn, each as one batch.

    A CPU's cores are busy with other tasks, so there one thread runs each method alone. On an
    accelerator, threads let the methods compile together.
    """
    if not is_accelerator:
        return [[[name] for name in methods]]
    groups: dict[Hashable, list[str]] = defaultdict(list)
    sequential = []
    for name in methods:
        method = study.resolved_methods[name]
        if method.runs_concurrently:
            groups[method.get_batch_group() or name].append(name)
        else:
            sequential.append([name])
    return [[group] for group in groups.values()] + [sequential] * bool(sequential)
