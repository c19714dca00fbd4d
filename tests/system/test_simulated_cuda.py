"""Each kind of model on a simulated card: no tensor is on the wrong device, and the host seldom waits."""

import json
import subprocess
import sys

import pytest

from tests.recipes import ROOT, fine_tuning, lines_of, tiny_recipe, write_recipe
from tests.synthetic_runs import from_the_baseline

KINDS = ("new", "nllb", "t5", "llama", "encoder")
# With cross-entropy alone, and with OT and AT. transformers looks at each attention mask once in a pass. A frozen
# encoder reads its sentences' ids, and here meets new ones in each step. A decoder-only model looks for the sentence.
STEP_WAITS = {"new": (3, 6), "nllb": (3, 6), "t5": (2, 4), "llama": (1, 14), "encoder": (8, 16)}
SHORT = ["training.max_steps=3", "training.logging_steps=9", "training.save_steps=9", "training.disable_tqdm=true"]
TERMS = ["training.ot_weight=0.1", "training.agreement_weight=0.1"]
TAUGHT = [
    *(f"training.{kind}_ratio=1" for kind in ("distillation", "back_translation", "denoising")),
    *(f"training.{kind}_teacher_share=0.7" for kind in ("distillation", "back_translation")),
    "training.synthetic_refresh_steps=4",
    "training.max_tokens_per_batch=100",
]


@pytest.fixture(scope="module")
def report(made_once, corpus, checkpoint, small_demo):
    """What each command did on the card. One process runs them all, since starting takes longer than training."""

    def build(folder):
        (folder / "data").mkdir(exist_ok=True)
        for path in corpus.glob("train.en-[df][er].*"):
            (folder / "data" / path.name).write_text("\n".join(lines_of(path)[:60]), encoding="utf-8")
        recipe, plan = write_recipe(folder / "tiny.yaml", tiny_recipe(corpus, folder)), []

        def add(name, *arguments, has_bf16=True):
            plan.append([name, has_bf16, *arguments])

        for kind in KINDS:
            start = checkpoint("xlm-roberta" if kind == "encoder" else kind) if kind != "new" else None
            model = fine_tuning(start) if start else []
            if kind == "encoder":
                model += ["model.config={d_model: 16}", "model.freeze_encoder=1"]
            named = ["--model", start] if start else ["--from-scratch"]
            add(f"{kind} init", "init", folder / "data", *named, "--output", folder / f"{kind}.yaml")
            run = ["train", recipe, *model, *SHORT]
            add(f"{kind} fp16", *run, *TERMS, "training.fp16=true", f"training.output_dir={folder}/{kind}-fp16")
            scored = "data.test=[{files: {de: test.de, fr: test.fr}, lines: ':1'}]"
            add(f"{kind} bf16", *run, "training.bf16=true", scored, f"training.output_dir={folder / kind}")
            add(f"{kind} greedy", "translate", folder / kind, "sa ne.", "de", "fr", 1, has_bf16=False)
            add(f"{kind} beam", "translate", folder / kind, "sa ne.", "de", "fr", 3)
        taught = [*SHORT, *TAUGHT, "training.bf16=true", "training.eval_strategy=no", "data.test=null"]
        add("taught", "train", *from_the_baseline(small_demo, folder / "taught", *taught))
        (folder / "plan.json").write_text(json.dumps(plan, default=str))
        command = [sys.executable, "-m", "tests.simulated_runs", folder / "plan.json", folder / "report.json"]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
        assert result.returncode == 0, result.stderr[-6000:]

    return json.loads((made_once("simulated-cuda", build) / "report.json").read_bytes())


def waits(entry):
    return sum(entry["waits"].values())


def test_no_command_mixes_devices(report):
    assert {name: entry["faults"] for name, entry in report.items() if entry["faults"]} == {}


def test_the_card_notices_a_misplaced_tensor_and_a_wait(report):
    assert report["planted"]["noticed"] == {"faults": 1, "waits": 1}


@pytest.mark.parametrize("kind", KINDS)
def test_every_product_of_a_step_is_in_half_precision_even_the_heads(report, kind):
    assert list(report[f"{kind} fp16"]["products"]) == ["torch.float16"]
    assert list(report[f"{kind} bf16"]["products"]) == ["torch.bfloat16"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_card_without_bf16_decodes_in_float16_unless_the_model_would_overflow(report, kind):
    assert report[f"{kind} greedy"]["types"] == ["torch.float32" if kind == "t5" else "torch.float16"]
    assert report[f"{kind} beam"]["types"] == ["torch.bfloat16"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_host_waits_once_for_a_decoded_token(report, kind):
    assert waits(report[f"{kind} greedy"]) == waits(report[f"{kind} beam"]) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_the_host_waits_only_so_often_in_a_step(report, kind):
    plain, aligned = STEP_WAITS[kind]
    assert waits(report[f"{kind} bf16"]) <= plain and waits(report[f"{kind} fp16"]) <= aligned


def test_four_kinds_of_batch_wait_only_for_the_masks_of_one_pass_and_one_of_the_teacher(report):
    assert waits(report["taught"]) == 2 * waits(report["new bf16"])
    assert all("masking_utils" in place for place in report["taught"]["waits"])
