"""The stages, in order. Each imports torch and Ray only once it has work to do."""

from ct2.execution.spec import StageSpec

_CHECK_EVALUATE = "ct2.stages.evaluate:check_evaluate"
_TABLE = (
    StageSpec(
        "shard", "write the photos as shuffled WebDataset tars, with a manifest",
        sections=("data", "shard"), run="ct2.stages.shard:run_shard", algorithm_version=2,
    ),
    StageSpec(
        "stats", "count the colors, for the prior and the luminance masks",
        sections=("stats",), run="ct2.stages.stats:run_stats",
    ),
    StageSpec(
        "train", "train a model",
        sections=("model", "train"), run="ct2.stages.train:run_train",
        # Training is wasted if its model cannot be scored.
        checks=("ct2.stages.train:check_train", _CHECK_EVALUATE),
    ),
    StageSpec(
        "evaluate", "score the trained model beside the gray input and the champion",
        sections=("evaluate",), run="ct2.stages.evaluate:run_evaluate", checks=(_CHECK_EVALUATE,),
    ),
    StageSpec(
        "promote", "register the trained model, and make it the champion if it passes the gate",
        sections=("promote",), run="ct2.stages.promote:run_promote",
    ),
    StageSpec(
        "infer", "colorize a directory or an archive on Ray",
        sections=("infer",), run="ct2.stages.infer:run_infer",
        checks=("ct2.stages.infer:check_infer",), in_retraining=False,
    ),
)  # fmt: skip
STAGES = {stage.name: stage for stage in _TABLE}
RETRAINING_STAGES = [stage.name for stage in _TABLE if stage.in_retraining]
