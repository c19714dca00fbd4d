import sys
from pathlib import Path

import pytest

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.evaluation.measures import ExtraMetric
from tests.recipes import results_of, write_recipe

EXACT = """
def exact(sources, outputs, references):
    assert all(source.startswith("source") for source in sources)
    return [output == reference for output, reference in zip(outputs, references)]

def wrong(*texts):
    return [not right for right in exact(*texts)]

wrong.higher_is_better = False
"""


def test_a_users_metric_is_scored_and_then_compared_without_its_code(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    references = [f"reference number {n} is here" for n in range(40)]
    Path("users_metric.py").write_text(EXACT)
    Path("test.qaa").write_text("\n".join(f"source {n}" for n in range(40)))
    Path("test.qab").write_text("\n".join(references))
    data = {"test": [{"files": {"qaa": "test.qaa", "qab": "test.qab"}, "directions": ["qaa-qab"]}]}
    keys = {
        "data": data,
        "evaluation": {"extra_metrics": {name: f"users_metric:{name}" for name in ("exact", "wrong")}},
    }
    for name, right in (("good", 36), ("bad", 10)):
        Path(name, "translations/test").mkdir(parents=True)
        Path(name, "translations/test/qaa-qab.txt").write_text("\n".join(references[:right] + ["no"] * (40 - right)))
        assert f"{right / 40:.3f}" in command("evaluate", name, write_recipe(Path(f"{name}.yaml"), keys)).out
    results = results_of("bad/eval/test")
    assert results["directions"][0]["exact"] == results["summary"]["retained"]["exact"] == 0.25

    del sys.modules["users_metric"]
    table = command("compare", "good/eval/test", "bad/eval/test").out.splitlines()
    row = next(line for line in table if " exact " in line)
    assert "0.900 ±" in row and "0.250 ±" in row and row.endswith("p=0.001 ▼") and "users_metric" not in sys.modules
    errors = next(line for line in table if " wrong " in line)
    assert "0.100 ±" in errors and "0.750 ±" in errors and errors.endswith("▼")


@pytest.mark.parametrize("name", ["bleu", "BLEU", "chrf++", "on_target", "kind", "signature", "a | b", ""])
def test_a_name_must_be_free_and_plain(name):
    with pytest.raises(UsageError, match="name"):
        ExtraMetric(name, "statistics:fmean")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda *_: 0.5, "returned 0.5"),
        (lambda *_: None, "returned None"),
        (lambda *_: "12", "returned '12'"),
        (lambda *_: {0: 1, 1: 1}, "returned {0"),
        (lambda *_: [1, None], "returned .1, None"),
        (lambda *_: [1], "2 sentences, and returned .1"),
        (lambda *_: [1, float("nan")], "finite .* returned .1, nan"),
        (lambda outputs: [1, 1], "TypeError"),
    ],
)
def test_a_bad_function_is_named_with_what_it_did(function, cause):
    with pytest.raises(UsageError, match=f"extra_metrics.mine.*{cause}"):
        ExtraMetric("mine", function)(["c", "d"], ["a", "b"], ["a", "b"])
