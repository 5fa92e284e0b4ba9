"""Decides whether enough new photos have accumulated for `ct2 retrain` to train."""

from ct2.console import print_message
from ct2.data.splits import find_groups
from ct2.execution.context import StageContext
from ct2.execution.dataset import ShardedDataset
from ct2.execution.records import Record, list_records
from ct2.storage import Location


def has_enough_new_photos(context: StageContext) -> bool:
    """Compares with the photos of the last model that the gate judged, and prints the count."""
    shard, promotion = context.require_record("shard"), context.read_latest_record("promote")
    if not promotion:
        return True
    if promotion.upstream["shard"] == shard.result:
        print_message("retrain: no photo is new, changed or removed")
        return False
    count = _count_new_photos(context.workdir, shard, promotion.upstream["shard"])
    minimum = context.recipe.retrain.min_new_photos
    print_message(
        f"retrain: {count:,} new training photo{'s' * (count != 1)} since version "
        f"{promotion.outputs['version']}, {'fewer than' if count < minimum else 'at least'} "
        f"retrain.min_new_photos ({minimum:,}){'; not training' * (count < minimum)}"
    )
    return count >= minimum


def _count_new_photos(workdir: Location, shard: Record, judged_result: str) -> int:
    """Near-duplicates count once, and not at all if one of them was trained on."""
    photos = ShardedDataset(workdir, shard).get_training_hashes()
    judged = next((r for r in list_records(workdir, "shard") if r.result == judged_result), None)
    known = ShardedDataset(workdir, judged).get_training_hashes() if judged else photos[:0]
    if shard.algorithm_version == 1:  # its manifest has no perceptual hashes
        return len(set(photos["content"]) - set(known["content"]))
    groups, is_known = find_groups(photos, known)
    return groups[~is_known].nunique()
