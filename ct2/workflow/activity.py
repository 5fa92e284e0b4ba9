"""A heartbeat file that names the running stage. Unlike a lock, any machine can read it."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator

import psutil
from pydantic import BaseModel

from ct2.errors import UsageError
from ct2.execution.context import StageContext
from ct2.execution.fingerprints import hash_values
from ct2.execution.records import read_document, write_document
from ct2.storage import Location

_FILE = "activity.json"
_HEARTBEAT_INTERVAL, _HEARTBEAT_TIMEOUT = 20, 120  # seconds


class Activity(BaseModel):
    format_version: int = 1
    stage: str
    settings_hash: str
    is_retraining: bool
    host: str
    process_id: int
    heartbeat: float = 0  # Unix time; 0 once the stage has failed

    def is_running(self) -> bool:
        has_exited = self.host == socket.gethostname() and not psutil.pid_exists(self.process_id)
        return not has_exited and time.time() - self.heartbeat < _HEARTBEAT_TIMEOUT

    def describe_process(self) -> str:
        return f"process {self.process_id} on {self.host}"


def read_activity(workdir: Location) -> Activity | None:
    with contextlib.suppress(FileNotFoundError):  # the stage has just finished
        return read_document(workdir / _FILE, Activity)
    return None


def hash_settings(context: StageContext) -> str:
    return hash_values(context.recipe.flatten_sections(context.stage.sections))


@contextlib.contextmanager
def record_activity(context: StageContext) -> Iterator[None]:
    """The file remains if the stage fails or is killed, which marks it as interrupted."""
    file, stop = context.workdir / _FILE, threading.Event()
    activity = Activity(
        stage=context.stage.name,
        settings_hash=hash_settings(context),
        is_retraining=context.is_retraining,
        host=socket.gethostname(),
        process_id=os.getpid(),
    )

    def write_heartbeat(heartbeat: float) -> None:
        with contextlib.suppress(OSError):  # the stage reports a storage failure itself
            write_document(file, activity.model_copy(update={"heartbeat": heartbeat}))

    def repeat_heartbeat() -> None:
        while not stop.wait(_HEARTBEAT_INTERVAL):
            write_heartbeat(time.time())

    write_heartbeat(time.time())
    thread, is_interrupted = threading.Thread(target=repeat_heartbeat, daemon=True), False
    thread.start()
    try:
        yield
    except BaseException as error:
        is_interrupted = not isinstance(error, UsageError)
        raise
    finally:
        stop.set()
        thread.join()
        write_heartbeat(0) if is_interrupted else file.delete()
