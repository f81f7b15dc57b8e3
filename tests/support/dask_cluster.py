"""A Dask cluster on the loopback interface."""

import logging
from contextlib import contextmanager

import dask
from distributed import Client, LocalCluster


@contextmanager
def start_client(allowed_failures=0, **options):
    defaults = {"n_workers": 1, "threads_per_worker": 1, "processes": False, "host": "127.0.0.1"}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": allowed_failures}),
        LocalCluster(
            **defaults | options,
            protocol="tcp://",
            scheduler_port=0,
            dashboard_address=None,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client
