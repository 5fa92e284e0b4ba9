"""Every key of a recipe, with its type, default and description."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.fields import FieldInfo

from ct2.batch.options import BatchOptions
from ct2.errors import redact_credentials
from ct2.hardware import Precision
from ct2.inference.options import Saturation, WorkingSize
from ct2.networks.config import Preset, TextEncoderName
from ct2.settings import Role, Settings
from ct2.training.settings import Fraction, TrainSettings

Metric = Literal[
    "psnr", "ssim", "colorfulness", "lpips", "frechet_vgg", "fid", "r_precision", "damage_shift"
]
Path = Annotated[str | None, Role.PATH]
Captions = Annotated[str | None, Role.CAPTIONS]
WorkerCount = Annotated[PositiveInt | None, Role.OPERATIONAL]
UseGpu = Annotated[bool | None, Role.OPERATIONAL]


def _parse_list(value: Any) -> Any:
    if isinstance(value, str):
        value = value.strip("[]").replace(",", " ").split()
    return [str(item).strip("\"'").lower() for item in value] if isinstance(value, list) else value


class Data(Settings):
    train: Path = Field(None, description="training photos; quickstart has a default")
    val: Path = Field(None, description="validation photos; none splits them from data.train")
    val_share: float = Field(0.05, gt=0, lt=1, description="validation fraction, without data.val")
    captions: Captions = Field(None, description="a caption file, or `beside` for .txt files")
    val_captions: Captions = Field(None, description="for data.val; by default data.captions")
    pairs: Captions = Field(None, description="obj2col.json; by default a rule finds the pairs")


class Shard(Settings):
    max_side: int = Field(512, ge=32, le=1024, description="maximum short side of a training photo")
    photos_per_shard: PositiveInt = Field(1000, description="photos per shard, up to about 256 MB")
    min_colorfulness: float = Field(10, ge=0, description="exclude near-gray photos below this")
    min_color_variation: float = Field(
        0, ge=0, description="exclude toned training photos below this, in ab units"
    )
    min_hue_spread: float = Field(
        0, ge=0, le=80, description="exclude single-hue training photos below this, in degrees"
    )
    needs_color: bool = Field(False, description="train only on photos whose captions name a color")


class Stats(Settings):
    coverage: float = Field(
        0.9999, gt=0, le=1, description="fraction of a luminance band's pixels that its mask allows"
    )
    uniform_share: float = Field(
        0.5, gt=0, le=1, description="λ, the weight of the uniform prior in the class weights"
    )


class Model(Settings):
    """A key that is none comes from the preset, or from the model that training starts from."""

    preset: Preset | None = Field(
        None, description="fast (the default), paper, or lcoder-light, -small, -base or -large"
    )
    encoder: str | None = Field(None, description="the image encoder, as a timm ViT's name")
    encoder_depth: PositiveInt | None = Field(None, description="encoder blocks to keep")
    lora_rank: PositiveInt | None = Field(None, description="rank of the encoder's LoRA adapters")
    pretrained: bool = Field(True, description="initialize the encoder with the hub's weights")
    size: WorkingSize | None = Field(None, description="working resolution in pixels")
    width: int | None = Field(None, ge=64, multiple_of=64, description="channels of the decoder")
    depth: PositiveInt | None = Field(None, description="blocks of the color transformer")
    luminance_selection: bool | None = Field(None, description="mask color tokens by luminance")
    color_attention: bool | None = Field(None, description="let patches attend to color tokens")
    color_query: bool | None = Field(None, description="score colors by the query, not by an MLP")
    text_encoder: TextEncoderName | None = Field(None, description="BERT's or MiniLM's hub name")
    text_depth: PositiveInt | None = Field(None, description="text encoder layers to keep")
    caption_depth: PositiveInt | None = Field(None, description="number of decoupling blocks")
    decoupling: bool | None = Field(None, description="use separate object and color tokens")
    evolution: bool | None = Field(None, description="update the word tokens in each block")
    bidirection: bool | None = Field(None, description="let word tokens attend to the image")
    upsampler: bool | None = Field(None, description="use L-CoDer's upsampler, not a linear head")
    temperature: PositiveFloat | None = Field(None, description="softmax temperature of decoding")
    saturation: Saturation | None = Field(None, description="multiplier for the decoded chroma")
    guidance: float | None = Field(
        None, ge=0, le=8, description="strength of the guidance that separates a caption's hues"
    )
    emphasis: Fraction | None = Field(None, description="exponent that favors high chroma over low")


class Train(TrainSettings):
    init: Annotated[str | None, Role.MODEL] = Field(None, description="a model to fine-tune")
    workers: WorkerCount = Field(None, description="DDP workers; by default one per GPU, or one")
    gpu: UseGpu = Field(None, description="train on GPUs; by default if the cluster has any")
    retries: Annotated[NonNegativeInt, Role.OPERATIONAL] = Field(
        5, description="maximum restarts after a worker or a node fails"
    )
    cache: Annotated[str | None, Role.OPERATIONAL] = Field(
        None, description="each worker's directory for train.views; by default under ~/.cache"
    )


class Evaluate(Settings):
    metrics: Annotated[list[Metric], BeforeValidator(_parse_list)] = Field(
        ["psnr", "ssim", "colorfulness", "lpips", "frechet_vgg"],
        description="may add fid, r_precision and damage_shift; the first three are always computed",
    )
    protocol: Literal["center", "val5k", "prints"] = Field(
        "center", description="val5k is the paper's; prints needs no true colors"
    )
    size: int = Field(256, ge=32, le=1024, description="side of the scored center crop in pixels")
    photos: int | None = Field(None, ge=2, description="maximum number of photos to score")
    fid_weights: Path = Field(None, description="a file that overrides the hub's Inception v3")
    clip: str | None = Field(None, description="a CLIP hub name or directory, for r_precision")
    precision: Precision = Field("auto", description="precision of the model and feature networks")
    workers: WorkerCount = Field(None, description="workers; by default one per GPU, or per CPU")
    gpu: UseGpu = Field(None, description="score on GPUs; by default if the cluster has any")


class Promote(Settings):
    name: str = Field("ct2", pattern=r"^[^/:@]+$", description="name of the registered model")
    tolerance: float = Field(
        0.0, ge=0, description="allowed relative loss in LPIPS; 0 requires a significant gain"
    )
    keep_colorfulness: Fraction = Field(
        0.95, description="minimum colorfulness, as a fraction of the champion's"
    )
    approval: Literal["automatic", "manual"] = Field(
        "automatic", description="manual makes a model that passes the gate only the challenger"
    )


class Retrain(Settings):
    min_new_photos: Annotated[PositiveInt, Role.OPERATIONAL] = Field(
        100, description="minimum number of new training photos for `ct2 retrain` to train"
    )


class Infer(BatchOptions):
    source: Path = Field(None, description="photos to colorize; by default the validation photos")
    dest: Path = Field(None, description="output directory; by default one in workdir")
    output: Literal["tree", "shards"] = Field(
        "tree", description="tree mirrors the source, and shards writes WebDataset tars"
    )
    photos_per_shard: PositiveInt = Field(1000, description="photos per tar, if output is shards")
    workers: WorkerCount = Field(None, description="workers; by default one per GPU, or per CPU")
    gpu: UseGpu = Field(None, description="colorize on GPUs; by default if the cluster has any")
    max_failure_rate: Annotated[Fraction, Role.OPERATIONAL] = Field(
        0.001, description="fraction of the photos that may fail before the job fails"
    )


class Tracking(Settings):
    uri: str | None = Field(
        None, description="MLflow's URI; by default MLFLOW_TRACKING_URI, or mlflow.db in workdir"
    )
    experiment: str = Field("ct2", min_length=1, description="name of the MLflow experiment")


class Cluster(Settings):
    address: str | None = Field(
        None, description="http://HEAD:8265 submits jobs; by default RAY_ADDRESS, or embedded Ray"
    )
    timeout: PositiveFloat = Field(1800, description="seconds to wait for nodes that a stage needs")


class Recipe(Settings):
    workdir: Annotated[str, Role.PATH] = Field("runs/RECIPE", description="output directory")
    data: Data = Data()
    shard: Shard = Shard()
    stats: Stats = Stats()
    model: Model = Model()
    train: Train = Train()
    evaluate: Evaluate = Evaluate()
    promote: Promote = Promote()
    retrain: Retrain = Retrain()
    infer: Infer = Infer()
    tracking: Tracking = Tracking()
    cluster: Cluster = Cluster()

    def flatten_sections(self, names: Iterable[str], operational: bool = False) -> dict[str, Any]:
        """Returns either the operational keys or the other keys, without credentials."""
        return {
            f"{section}.{name}": redact_credentials(value) if isinstance(value, str) else value
            for section in names
            for name, value in getattr(self, section).model_dump(mode="json").items()
            if has_role(f"{section}.{name}", Role.OPERATIONAL) == operational
        }


KEYS: dict[str, FieldInfo] = {"workdir": Recipe.model_fields["workdir"]} | {
    f"{section}.{name}": field
    for section, value in Recipe()
    if isinstance(value, Settings)
    for name, field in type(value).model_fields.items()
}


def has_role(key: str, role: Role) -> bool:
    return role in KEYS[key].metadata


def drop_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    return {k: value for k, value in settings.items() if k not in KEYS or value != KEYS[k].default}
