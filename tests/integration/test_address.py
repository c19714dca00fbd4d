from pathlib import Path

import pytest

from tests.recipes import results_of, write_recipe


def test_the_share_kept_is_reported_for_both_routes(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    files = {
        "fr": "As-tu un chat ?|Avez-vous un chat ?|Vous êtes ici.|Il pleut fort ce soir.|Tu es là.",
        "de": "Hast du eine Katze?|Haben Sie eine Katze?|Hier sind Sie.|Es regnet.|Da sind Sie.",
        "mine/translations/test/fr-de.txt": "Hast du Katzen?|Haben Sie Katzen?|Sie sind hier.|Es regnet.|Da bist du.",
        "mine/translations/test/fr-de.pivot.txt": "Hast du Katzen?|Hast du Katzen?|Hier.|Es regnet.|Da bist du.",
        "mine/translations/test/fr-en.txt": "Cats?|Cats?|You are here.|It rains.|There you are.",
    }
    Path("mine/translations/test").mkdir(parents=True)
    for name, text in files.items():
        Path(name).write_text(text.replace("|", "\n"), encoding="utf-8")
    files = {"fr": "fr", "de": "de", "en": "mine/translations/test/fr-en.txt"}
    data = {"train": [{"files": {"en": "gone", code: "gone"}} for code in ("de", "fr")], "test": [{"files": files}]}
    assert "address kept %" in command("evaluate", "mine", write_recipe(Path("mine.yaml"), {"data": data})).out
    results = results_of("mine/eval/test")
    kept = {kind: scores["form_of_address"] for kind, scores in results["summary"].items()}
    assert kept == {"supervised": None, "zero_shot": 100, "pivot": pytest.approx(100 / 3)}
    assert results["directions"][-1]["address_counts"] == {"pairs": 3, "polite_pairs": 2, "kept": 1, "switched": 1}
    assert "kept %" in Path("mine/eval/test/report.html").read_text(encoding="utf-8")
    assert "pivot address kept %" in command("compare", "mine/eval/test").out
