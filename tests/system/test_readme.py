"""The README's examples, and the package as it is installed."""

import re
import shlex
import shutil
import subprocess
import sys
import zipfile

from hf_zeroshot.common.files import files_in
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.recipe.schema import training_settings
from tests.recipes import ROOT, lines_of, results_of

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("recipes/*/README.md")]
SHRUNK = ["training.max_steps=2", "training.synthetic_refresh_steps=1", "decoding.beams=1"]
SHRUNK += ["evaluation.validation_sentences=2", "evaluation.representation_sentences=0"]
SHRUNK += ["model.config={d_model: 16, decoder_layers: 1, decoder_attention_heads: 2, decoder_ffn_dim: 32}"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def test_the_readmes_examples_run(corpus, checkpoint, command, timed_as, tmp_path, monkeypatch):
    timed_as(step=1)
    monkeypatch.setattr("hf_zeroshot.runs.init.DEFAULT_ENCODER", str(checkpoint("xlm-roberta")))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for path in [*corpus.glob("train.en-[df][er].*"), *(corpus / f"test.{code}" for code in ("en", "de", "fr"))]:
        (tmp_path / "data" / path.name).write_text("\n".join(lines_of(path)[: 3 if "test" in path.name else 40]))
    lines = [line for block in blocks(ROOT / "README.md", "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("hf-zeroshot ")]
    printed = {words[0]: command(*words, *(SHRUNK if "recipe.yaml" in words else ())).out for words in commands}
    assert list(printed) == ["init", "train", "translate"] and printed["translate"].count("\n") == 3
    assert {row["kind"] for row in results_of("runs/recipe")["directions"]} >= {"supervised", "zero_shot", "pivot"}
    for block in blocks(ROOT / "README.md", "python"):
        exec(block, {})
    assert (tmp_path / "runs/tuned/model.safetensors").is_file()


def test_the_docs_recipes_are_valid_and_their_links_and_targets_exist(tmp_path):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for page in PAGES:
        for block in blocks(page, "yaml"):
            (tmp_path / "example.yaml").write_text(block)
            training_settings(load_recipe(tmp_path / "example.yaml"))
        text = page.read_text(encoding="utf-8")
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]+`", "", text)):
            linked = page.parent / path if path else page
            assert linked.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings], page
        assert set(re.findall(r"(?:^|`)make ([\w-]+)(?=`|$| +#| [A-Z]+=)", text, re.M)) <= set(targets), page


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "hf_zeroshot", source / "hf_zeroshot", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert set(wheel.namelist()) >= set(files_in(source, "hf_zeroshot/**/*"))
