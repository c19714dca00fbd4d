import pytest
from accelerate.state import AcceleratorState

from hf_zeroshot import Translator
from tests.recipes import history_of, lines_of

pytestmark = pytest.mark.gpu

TERMS = [f"training.{name}_weight=0.1" for name in ("ot", "agreement", "sra", "cl", "crossconst")]


@pytest.mark.parametrize("setting", ["bf16=false", "bf16=true", "fp16=true", "torch_compile=true"])
def test_a_gpu_gives_the_losses_of_a_cpu(setting, recipe, command, tmp_path):
    shared = [*TERMS, "model.config.dropout=0", "training.logging_steps=1"]
    command("train", recipe, *shared, "training.use_cpu=true", f"training.output_dir={tmp_path}/cpu")
    AcceleratorState._reset_state(reset_partial_state=True)
    command("train", recipe, *shared, f"training.{setting}")
    on_cpu, on_gpu = (
        {key: value for key, value in history_of(tmp_path / run)[0].items() if "loss" in key} for run in ("cpu", "run")
    )
    assert on_gpu == pytest.approx(on_cpu, rel=0.05, abs=1e-3)


def test_a_gpu_translates_as_a_cpu_does(trained, small_demo):
    lines = lines_of(small_demo / "data" / "test.qab")
    assert Translator(trained, "cuda").translate(lines, "qab", "qaa") == Translator(trained, "cpu").translate(
        lines, "qab", "qaa"
    )
