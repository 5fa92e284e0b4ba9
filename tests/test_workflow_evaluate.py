"""The evaluation report, and `ct2 score`."""

import re
import shutil
import subprocess

import pytest
from support import create_photo, read_latest_record


def test_the_report_works_in_a_browser_and_escapes_markup(workflow, tmp_path):
    probe = """<script>const slider = document.querySelector("input"); slider.value = 80;
        slider.dispatchEvent(new Event("input", {bubbles: true}));
        onload = () => document.body.dataset.checks = [
          [...document.images].every(image => image.naturalWidth),
          document.documentElement.scrollWidth <= innerWidth,
          getComputedStyle(document.querySelector(".before")).clipPath.includes("20%")]</script>"""
    html = (
        read_latest_record(workflow.workdir, "evaluate")["directory"] / "report.html"
    ).read_text()
    assert not re.search(r"""(src|href)=["'](?!data:)""", html)
    (tmp_path / "page.html").write_text(html + probe)
    browser = [
        "chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile",
        "--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=500,800", "--dump-dom",
    ]  # fmt: skip
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    page = subprocess.run([*browser, tmp_path / "page.html"], capture_output=True, text=True).stdout
    assert 'data-checks="true,true,true"' in page
    assert "&lt;img src=x onerror" in page
    assert "<title>1" not in page


def test_scores_of_saved_outputs_equal_those_of_the_model_on_any_worker_count(
    workflow, run_cli, tmp_path
):
    model = workflow.model_directory
    run_cli(
        "colorize",
        workflow.root / "val",
        "-o",
        tmp_path / "colorized",
        "--model",
        model,
        "--format",
        "png",
        "--recolor",
    )
    scores = []
    for flags in (
        ["--pictures", tmp_path / "colorized"],
        ["--model", model, "--evaluate.workers", 2],
    ):
        options = "--workdir", tmp_path / "w", "--evaluate.size", 64, "--evaluate.metrics", "psnr"
        run_cli("score", workflow.root / "val", *flags, *options)
        scores.append(read_latest_record(tmp_path / "w", "score")["outputs"]["scores"])
    assert scores[0] == scores[1]


def test_old_prints_are_scored_without_true_colors(workflow, run_cli, tmp_path):
    (tmp_path / "prints").mkdir()
    for seed, size in enumerate([(96, 72), (60, 90), (700, 300)]):
        create_photo(seed, *size).convert("L").save(tmp_path / f"prints/{seed}.png")
    options = "--workdir", tmp_path / "w", "--evaluate.protocol", "prints", "--evaluate.workers", 1
    output = run_cli("score", tmp_path / "prints", "--model", workflow.model_directory, *options)
    record = read_latest_record(tmp_path / "w", "score")
    scores = record["outputs"]["scores"]
    assert scores["model"].keys() == {"colorfulness", "color_variation", "toned", "damage_shift"}
    assert scores["gray"]["toned"]["value"] == 1
    assert 0 < scores["model"]["damage_shift"]["value"] < 2
    assert "Color shift under damage" in (record["directory"] / "report.html").read_text()
    assert "PSNR" not in output
    refusal = run_cli("evaluate", workflow.recipe, "--evaluate.protocol", "prints", status=2)
    assert "only for `ct2 score`" in refusal
