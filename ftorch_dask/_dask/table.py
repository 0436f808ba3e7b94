"""A table of what each worker has done."""

from __future__ import annotations

import distributed
import pandas as pd

from ftorch_dask._dask.carrier import current_client
from ftorch_dask._dask.worker import describe


def worker_table(client: distributed.Client | None = None) -> pd.DataFrame:
    """Tabulate what each worker has done since it started.

    Parameters
    ----------
    client : distributed.Client, optional
        By default, the current one. With no cluster, the one row is for this process.

    Returns
    -------
    pandas.DataFrame
        A row for each worker: `host`, `threads`, `models_loaded`, `samples`, `copies` (input
        batches that were not views), seconds spent in load, transfer and forward, and the `device`
        and `path` (tuned or plain, and why) of its latest task.

    See Also
    --------
    benchmark, cache_info

    Examples
    --------
    >>> {"device", "samples", "forward_seconds"} <= set(worker_table().columns)
    True
    """
    client = client or current_client()
    rows = client.run(describe) if client else {"local": describe()}
    table = pd.DataFrame(list(rows.values()), index=list(rows), columns=list(describe()))
    return table.rename_axis("worker").sort_index()
