"""Maps functions over Arrow tables with Ray Data. Each table is one block, and so one task."""

import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import pyarrow as pa
import ray.data

from ct2.cluster.placement import wait_for_capacity
from ct2.cluster.session import SharedPath, check_paths_once, get_session
from ct2.data import entry_rows
from ct2.data.containers import listing
from ct2.data.entry import Entry
from ct2.errors import CT2Error, UsageError
from ct2.hardware import configure_worker_process, select_worker_device

type TableFunction = Callable[[pa.Table], pa.Table]
type Tables = Iterable[pa.Table]


def map_tables(
    function: TableFunction, tables: Tables, ordered: bool = False
) -> Iterator[pa.Table]:
    paths = tuple(get_session().shared_paths)
    return _execute(partial(_call_function, lambda: function, paths), tables, ordered)


def map_tables_in_actors(
    create_function: Callable[[], TableFunction],
    tables: Tables,
    actor_count: int,
    gpu: bool = False,
    ordered: bool = False,
    skip_crashes: bool = False,
    in_flight: int = 2,
    max_actor_count: int | None = None,
) -> Iterator[pa.Table]:
    """Each actor calls `create_function` once, and is sent `in_flight` tables at a time.

    `skip_crashes` drops a table that kills its actor, and may drop those in flight with it. The
    pool grows to `max_actor_count` if the cluster adds nodes.
    """
    # A range, so that the pool works with the actors that it gets and waits for none.
    pool = ray.data.ActorPoolStrategy(
        min_size=1,
        max_size=max_actor_count or actor_count,
        initial_size=actor_count,
        max_tasks_in_flight_per_actor=in_flight,
    )
    options = {"num_gpus": 1, "num_cpus": 0} if gpu else {"num_cpus": 1}
    # The default is unlimited retries, and the cause may be a file that crashes a decoder.
    options |= {"max_task_retries": 2}
    constructor_arguments = create_function, gpu, tuple(get_session().shared_paths)
    arguments = {"compute": pool, "fn_constructor_args": constructor_arguments, **options}
    return _execute(_Actor, tables, ordered, skip_crashes, **arguments)


def list_members_on_cluster(entries: list[Entry]) -> Iterator[Iterator[Entry]]:
    """Lists each container's members in a task. It is a `list_all_members` function."""

    def list_members(table: pa.Table) -> pa.Table:
        [container] = entry_rows.decode_entries(table)
        return entry_rows.pack_entries(listing.iter_members(container))

    tables = (entry_rows.encode_entries([entry]) for entry in entries)
    return map(entry_rows.unpack_entries, map_tables(list_members, tables, ordered=True))


def _execute(
    function: Any, tables: Tables, ordered: bool, skip_crashes: bool = False, **options: Any
) -> Iterator[pa.Table]:
    if not (blocks := list(tables)):
        return
    wait_for_capacity("GPU" if options.get("num_gpus") else "CPU", 1)
    dataset = ray.data.from_blocks(blocks)
    del blocks
    dataset.context.execution_options.preserve_order = ordered
    dataset.context.max_errored_blocks = -1 if skip_crashes else 0
    with warnings.catch_warnings():  # `max_task_retries` has no named parameter
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        dataset = dataset.map_batches(function, batch_size=None, batch_format="pyarrow", **options)
    table: pa.Table
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        if "error" in table.column_names:
            error_class = UsageError if table["is_usage_error"][0].as_py() else CT2Error
            raise error_class(table["error"][0].as_py())
        yield table


class _Actor:
    def __init__(
        self, create_function: Callable[[], TableFunction], gpu: bool, paths: tuple[SharedPath, ...]
    ) -> None:
        # Runs on the first call, because an error in `__init__` would only restart the actor.
        @cache
        def get_function() -> TableFunction:
            select_worker_device(gpu)
            return create_function()

        self.get_function, self.paths = get_function, paths

    def __call__(self, table: pa.Table) -> pa.Table:
        return _call_function(self.get_function, self.paths, table)


def _call_function(
    get_function: Callable[[], TableFunction], paths: tuple[SharedPath, ...], table: pa.Table
) -> pa.Table:
    """Returns an error as a row, so that it reaches the driver even with `skip_crashes`."""
    configure_worker_process()
    try:
        check_paths_once(paths)
        return get_function()(table)
    except Exception as error:
        is_expected = isinstance(error, CT2Error | OSError)
        message = str(error) if is_expected else f"a worker failed:\n{traceback.format_exc()}"
        message = message.encode(errors="backslashreplace").decode()
        return pa.table({"error": [message], "is_usage_error": [isinstance(error, UsageError)]})
