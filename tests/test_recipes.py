import pytest
from support import ROOT

from ct2.config.load import format_value, list_shipped_recipes, load_recipe
from ct2.config.recipe import KEYS
from ct2.errors import UsageError

CANONICAL_YAML = "# café\ndata:\n  train: /photos/007\ntrain:\n  lr: 0.001\n  steps: 1000\n"


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CANONICAL_YAML.replace("\n", "\r\n").encode(),
        CANONICAL_YAML.encode("utf-16"),
        b"---\ndata.train: /photos/007/\ntrain: {lr: 1e-3, steps: 1_000}\ninfer:\n",
    ],
)
def test_encoding_and_yaml_style_do_not_change_a_recipe(tmp_path, content):
    path = tmp_path / "a.yaml"
    path.write_text(CANONICAL_YAML)
    expected = load_recipe(str(path), {}).recipe
    path.write_bytes(content)
    assert load_recipe(str(path), {}).recipe == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train:\n  step: 5\n", "did you mean train.steps"),
        (b"train:\n  steps: 5\ntrain:\n  steps: 6\n", "line 4: train.steps is given twice"),
        (b"train:\n\tsteps: 5\n", "line 2: not valid YAML"),
        (b"train:\n  steps:5\n", "must hold `key: value` lines"),
        (b"train:\nsteps: 5\n", "did you mean train.steps"),
        (b"train: {lr: nan}", "train.lr"),
        (CANONICAL_YAML.encode("cp1252"), "UTF-8"),
        (b"", "is empty"),
        (b"#" * (2 << 20), "limit is 1 MB"),
    ],
    ids=range(9),
)
def test_an_invalid_recipe_raises_a_specific_error(tmp_path, content, message):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load_recipe(str(tmp_path / "a.yaml"), {})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--train.stpes", "5"], "did you mean train.steps"),
        (["--train.steps"], "needs a value"),
        (["--train.steps", "-1"], "greater than 0"),
        (["--data.train", "/nowhere"], "does not exist"),
        (["--data.train", "empty"], "contains no photos"),
        (["--data.train", ""], "is empty"),
    ],
)
def test_an_invalid_flag_gives_a_one_line_error(run_cli, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    output = run_cli("run", "quickstart", *flags, status=2)
    assert message in output
    assert output.count("\n") == 1


def test_the_shipped_recipes_load_and_imagenet_paper_has_the_published_settings():
    recipes = {name: load_recipe(name, {}).recipe for name in list_shipped_recipes()}
    assert set(recipes) == {
        "quickstart", "starter", "starter-refine", "imagenet-fast", "imagenet-paper", "captions"
    }  # fmt: skip
    train = recipes["imagenet-paper"].train
    actual = train.batch_size, train.optimizer, train.lr, train.momentum, train.epochs
    assert (*actual, train.l1_weight) == (16, "sgd", 1e-3, 0.9, 10, 10)
    assert all("fid" in recipes[f"imagenet-{name}"].evaluate.metrics for name in ("fast", "paper"))


def test_the_manual_lists_every_key_with_its_default():
    page = (ROOT / "docs/recipes.md").read_text()
    assert not [
        key
        for key, field in KEYS.items()
        if f"`{key}` | {format_value(field.default)} |" not in page
    ]


def create_nested_aliases(template):
    levels = (f"a{n}: &a{n} {template.replace('@', f'*a{n - 1}')}\n" for n in range(1, 40))
    return "a0: &a0 {}\n" + "".join(levels)


@pytest.mark.parametrize(
    "content",
    [
        create_nested_aliases("[@, @, @]"),
        create_nested_aliases("{x: @, y: @}"),
        create_nested_aliases("{<<: [@, @]}"),
        "&a {'': *a}",
        "train: &a {<<: *a}",
        "evaluate: {metrics: &a [*a]}",
        f"workdir: &a {'x' * 10_000}\nevaluate: {{metrics: [{'*a, ' * 1000}]}}",
    ],
    ids=range(7),
)
def test_nested_and_self_referential_aliases_are_refused(tmp_path, content):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(UsageError, match="aliases"):
        load_recipe(str(tmp_path / "a.yaml"), {})


def test_anchors_and_merge_keys_are_resolved(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "evaluate: &shared {workers: 3, size: &size 96}\n"
        "infer: {<<: [{workers: 2}, *shared]}\n"
        "train: {<<: *shared, workers: 1, pixels: *size}\n"
    )
    recipe = load_recipe(str(tmp_path / "a.yaml"), {}).recipe
    assert (recipe.infer.workers, recipe.infer.size) == (2, 96)
    assert (recipe.train.workers, recipe.train.size, recipe.train.pixels) == (1, 96, 96)
