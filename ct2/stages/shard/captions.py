"""Matches captions to the shard stage's photos, and lists the unused ones."""

from collections import defaultdict

import pyarrow as pa

from ct2.captions.files import BESIDE
from ct2.console import print_message
from ct2.data.captioned import NO_PHOTO, UnusedCaption, match_training_captions
from ct2.data.entry import Entry, strip_container_suffix
from ct2.data.photo_paths import describe_mismatch
from ct2.data.sources import is_pattern
from ct2.data.tables import write_table
from ct2.errors import UsageError
from ct2.execution.task import StageTask
from ct2.storage import Location
from ct2.tracking.runs import StageRun

UNUSED_FILE = "unused-captions.parquet"


def gather_captions(
    task: StageTask, run: StageRun, locations: dict[str, Location], entries: dict[str, list[Entry]]
) -> dict[tuple[str, str], str]:
    """Returns serialized captions by source and name, or nothing without data.captions."""
    data = task.context.recipe.data
    if not data.captions:
        if data.val_captions or data.pairs:
            raise UsageError("data.val_captions and data.pairs need data.captions")
        return {}
    groups = defaultdict(list)
    for source in entries:
        file = data.val_captions if source == "val" and data.val_captions else data.captions
        groups[file, source if file == BESIDE else ""].append(source)
    captions, unused = dict[tuple[str, str], str](), list[UnusedCaption]()
    for (file, _), group in groups.items():
        keys = [(source, entry.name) for source in group for entry in entries[source]]
        # One file may serve both sources, and distinguish them by their directory names.
        renamed = [
            _add_prefix(entry, locations[source]) if group[1:] else entry
            for source in group
            for entry in entries[source]
        ]
        packed, rejected = match_training_captions(renamed, file, data.pairs)
        if not any(packed):
            remark = describe_mismatch((c.name for c in rejected if c.cause == NO_PHOTO), renamed)
            raise UsageError(
                f"no usable caption of {file} names a photo of data.{group[0]}{remark}"
            )
        captions |= dict(zip(keys, packed, strict=True))
        unused += rejected

    schema = pa.schema(dict.fromkeys(UnusedCaption._fields, pa.string()))
    path = task.directory / UNUSED_FILE
    write_table(path, pa.Table.from_pylist([caption._asdict() for caption in unused], schema))
    run.log_file(UNUSED_FILE, path.read())
    orphan_count = sum(caption.cause == NO_PHOTO for caption in unused)
    unusable_count = len(unused) - orphan_count
    run.log_metrics({"captions_without_photo": orphan_count, "captions_unusable": unusable_count})
    if unused:
        print_message(
            f"shard: {orphan_count:,} captions have no photo, and {unusable_count:,} cannot be "
            f"used. Each is listed in {path}"
        )
    return captions


def _add_prefix(entry: Entry, source: Location) -> Entry:
    """Prefixes the entry's names with the directory that they are relative to."""
    root = source.parent if is_pattern(source) else source
    prefix = root.name if entry.file != source else strip_container_suffix(source.name)
    original_name = entry.original_name and f"{prefix}/{entry.original_name}"
    return entry._replace(name=f"{prefix}/{entry.name}", original_name=original_name)
