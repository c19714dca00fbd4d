import copy
import gc
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

# Before torch and datasets are imported, and for every process that a test starts.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
_CACHE = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = f"{_CACHE.name}/datasets"
os.environ["HF_METRICS_CACHE"] = f"{_CACHE.name}/metrics"
os.environ["HF_MODULES_CACHE"] = f"{_CACHE.name}/modules"
os.environ["HF_TOKEN_PATH"] = f"{_CACHE.name}/no-token"
os.environ.pop("HF_TOKEN", None)

import pytest  # noqa: E402
import torch  # noqa: E402
from accelerate.state import AcceleratorState, GradientState  # noqa: E402
from filelock import FileLock  # noqa: E402

from hf_zeroshot import cli  # noqa: E402
from hf_zeroshot.decoding.model_engine import ModelEngine  # noqa: E402
from hf_zeroshot.runs.demo import demo_recipes, write_corpus  # noqa: E402
from hf_zeroshot.runs.dry_run import DryRun  # noqa: E402
from hf_zeroshot.runs.train import train  # noqa: E402
from tests import tiny_models  # noqa: E402
from tests.recipes import ROOT, tiny_recipe, write_recipe  # noqa: E402

pytest_plugins = ["tests.training"]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each run collects garbage, which is slow while it has to visit all that torch and transformers hold."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.fixture(autouse=True)
def _no_default_download(monkeypatch):
    """`init` would fetch the real encoder. This name is no repository's, so it trains from nothing."""
    monkeypatch.setattr("hf_zeroshot.runs.init.DEFAULT_ENCODER", "/no/encoder/in/tests")


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Builds a folder once for all test processes. Set HF_ZEROSHOT_TEST_MODELS to a folder to keep them for later."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    base = Path(os.environ.get("HF_ZEROSHOT_TEST_MODELS", base))

    def make(name, build):
        with FileLock(base / f"{name}.lock"):
            if not (base / f"{name}.done").exists():
                (base / name).mkdir(exist_ok=True)
                build(base / name)
                (base / f"{name}.done").touch()
        return base / name

    return make


@pytest.fixture(scope="session")
def corpus(made_once):
    """Made-up text under real codes: train.en-XX.{en,XX}, and valid.XX and test.XX in all."""
    return made_once("corpus", tiny_models.write_text)


@pytest.fixture(scope="session")
def checkpoint(made_once, corpus):
    return lambda family: made_once(family, lambda folder: tiny_models.write_checkpoint(family, folder, corpus))


@pytest.fixture(scope="session")
def small_demo(made_once):
    def build(folder):
        write_corpus(folder / "data", seed=1, pairs=4000, test_sentences=40)
        for recipe in demo_recipes(folder, 1, ["qab", "qac"], stage_steps=(350, 250)).values():
            train(recipe)

    return made_once("demo", build)


@pytest.fixture(scope="session")
def trained(small_demo):
    """A model that really translates among qaa, qab and qac."""
    return small_demo / "ot_at"


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("HF_ZEROSHOT_DATA") or ROOT.parent / "shared" / "data").resolve()
    if not (folder / "multi30k").is_dir():
        reason = "Multi30k and NTREX are not here: set HF_ZEROSHOT_DATA"
        (pytest.fail if os.environ.get("HF_ZEROSHOT_REQUIRE_DATA") else pytest.skip)(reason)
    return folder


@pytest.fixture(scope="session")
def ntrex(real_data):
    return lambda code: next((real_data / "ntrex").glob(f"newstest2019-*.{code}.txt"))


@pytest.fixture
def recipe(tmp_path, corpus):
    """The file of a recipe that trains for four steps into tmp_path/run."""
    return write_recipe(tmp_path / "tiny.yaml", tiny_recipe(corpus, tmp_path / "run"))


@pytest.fixture
def timed_as(monkeypatch):
    """Fixes the machine's speed for `init` and `inspect`, in place of timing it. A step has 20 rows."""

    def fix(step, sentence=1e-4, reading=0.0):
        def time_stages(recipe, data):
            steps_per_epoch = sum(len(part.rows) for part in data.pairs) // 20
            return DryRun(data, steps_per_epoch, 5, step, 2 * step, reading, 0, sentence, sentence)

        for module in ("init", "dry_run"):
            monkeypatch.setattr(f"hf_zeroshot.runs.{module}.time_stages", time_stages)
        return time_stages

    return fix


@pytest.fixture
def brief_output(monkeypatch):
    """Stops each translation after a few tokens, since a model with random weights never ends one."""
    decode = ModelEngine.decode

    def briefly(engine, requests, target, config):
        config = copy.copy(config)
        config.max_length = min(config.max_length, 8)
        return decode(engine, requests, target, config)

    monkeypatch.setattr(ModelEngine, "decode", briefly)


@pytest.fixture
def command(monkeypatch, capfd):
    """Runs the command line in this process."""

    def run(*arguments, expect=0):
        logger = cli.logging.getLogger("hf_zeroshot")
        monkeypatch.setattr(sys, "argv", ["hf-zeroshot", *map(str, arguments)])
        capfd.readouterr()
        try:
            with pytest.raises(SystemExit) as stop:
                cli.main()
        finally:
            logger.handlers.clear()
            logger.propagate = True
        out, err = capfd.readouterr()
        assert stop.value.code == expect, err
        return SimpleNamespace(out=out, err=err)

    return run
