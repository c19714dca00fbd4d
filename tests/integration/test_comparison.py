import json
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest
from playwright.sync_api import sync_playwright

from tests.recipes import lines_of, results_of

HOSTILE = "<script>alert(1)</script> | 50%_$x$ \\input{a}"


def copy_run(run, folder, **changes):
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("checkpoint-*"))
    (folder / "results.json").write_text(json.dumps(results_of(run) | changes))
    return folder


def row_of(text, start):
    return next(line for line in text.splitlines() if line.startswith(start))


def test_directions_that_got_significantly_worse_are_marked(small_demo, command, tmp_path):
    twin = copy_run(small_demo / "ot_at", tmp_path / "twin", system="twin")
    command("compare", small_demo / "ot_at", small_demo / "zs", twin, "--output-dir", tmp_path)
    worse, same = (
        row_of((tmp_path / "comparison.md").read_text(), "| zero-shot | qab→qac").strip("| ").split(" | ")[-2:]
    )
    assert worse.endswith("▼") and same.endswith("p=1.000") and "±" in same
    assert r"$\downarrow$" in (tmp_path / "comparison.tex").read_text()


def test_seeds_of_one_system_become_one_row_with_their_spread(trained, command, tmp_path):
    directions = [row | {"bleu": row["bleu"] - 2} for row in results_of(trained)["directions"]]
    other = copy_run(trained, tmp_path / "other", seed=2, directions=directions)
    row = row_of(command("compare", trained, other, "--output-dir", tmp_path).out, "ot_at").split()
    assert row[1:3] == ["2", f"{results_of(trained)['summary']['supervised']['bleu'] - 1:.1f}"] and "1.4)" in row


def test_a_folder_is_refused_without_importing_torch(trained, command, tmp_path):
    assert "newer" in command("compare", copy_run(trained, tmp_path / "new", format=99), expect=2).err
    program = "import sys; sys.modules['torch'] = None; from hf_zeroshot.cli import main; main()"
    arguments = [sys.executable, "-c", program, "compare", trained, tmp_path, "--output-dir", tmp_path / "out"]
    ended = subprocess.run(arguments, capture_output=True, text=True)
    assert ended.returncode == 2 and "no results.json" in ended.stderr


def test_results_alone_compare_without_intervals(trained, command, tmp_path):
    shutil.copy(trained / "results.json", tmp_path)
    assert "lacks its translations" in command("compare", tmp_path, "--output-dir", tmp_path).out


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def opened(browser, path):
    page, events = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True), []
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or events.append(request.url))
    page.on("dialog", lambda dialog: events.append(dialog.dismiss()))
    page.goto(path.as_uri())
    assert not events and page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page


def test_the_page_leads_with_the_verdict_and_keeps_users_text_as_text(small_demo, browser, command, tmp_path):
    run = copy_run(small_demo / "ot_at", tmp_path / "run", system=HOSTILE)
    for path in (run / "translations" / "synthetic").iterdir():
        path.write_text("\n".join(["مرحبا بالعالم.", f"你好，世界。{HOSTILE}", *lines_of(path)[2:]]), encoding="utf-8")
    command("compare", small_demo / "zs", run, "--output-dir", tmp_path)
    page = opened(browser, tmp_path / "comparison.html")
    sections = page.eval_on_selector_all("section", "all => all.map(section => section.id)")
    assert sections == ["verdict", "scores", "falls", "heat-maps", "off-target", "maps", "training", "samples"]
    assert "The pivot is better: " in page.locator(
        "#verdict .findings"
    ).first.inner_text() and HOSTILE in page.inner_text("#verdict")
    assert page.locator("script").count() == 0 and page.locator("#maps img").count() == 2
    assert "agreement_loss" in page.inner_text("#training") and "worst" in page.inner_text("#samples")
    assert page.get_by_text("مرحبا").first.evaluate("cell => getComputedStyle(cell).direction") == "rtl"
    assert f"你好，世界。{HOSTILE}" in page.inner_text("#samples")
    assert r"50\%\_\$x\$ \textbackslash{}input\{a\}" in (tmp_path / "comparison.tex").read_text()
    assert r"&lt;script>alert(1)&lt;/script> \|" in (tmp_path / "comparison.md").read_text()


def test_compare_names_a_stronger_pivot_through_another_system(trained, command, tmp_path):
    def scored(name, direct, pivot):
        results, bleu = results_of(trained), {"zero_shot": direct, "pivot": pivot, "supervised": 50}
        directions = [row | {"bleu": bleu[row["kind"]]} for row in results["directions"]]
        summary = {kind: scores | {"bleu": bleu[kind]} for kind, scores in results["summary"].items()}
        return copy_run(trained, tmp_path / name, system=name, directions=directions, summary=summary, history=[])

    printed = command("compare", scored("first", 1, 45), scored("second", 40, 5), "--output-dir", tmp_path).out
    for place in (printed, (tmp_path / "comparison.html").read_text(encoding="utf-8")):
        assert "zero-shot directions is 45.0, from first, by pivot." in place


def test_the_page_stays_readable_at_30_languages(trained, browser, command, tmp_path):
    results, codes = results_of(trained), [f"q{a}{b}" for a in "abc" for b in "abcdefghij"]
    template = next(row for row in results["directions"] if row["kind"] == "zero_shot")
    directions = [*pairwise(codes), *((codes[-1], target) for target in codes[:-1])]
    results["directions"] = [template | {"source": s, "target": t, "on_target": 100} for s, t in directions]
    results["history"] = []
    results["representations"]["map"] = {code: [[n, n % 7]] for n, code in enumerate(codes)}
    (tmp_path / "results.json").write_text(json.dumps(results))
    command("compare", tmp_path, "--output-dir", tmp_path)
    page = opened(browser, tmp_path / "comparison.html")
    assert page.locator(".heat").first.locator("td[title]").count() == 58
    assert max(table.bounding_box()["width"] for table in page.locator(".heat").all()) <= 1180
    assert page.locator(".heat td[title]").first.evaluate("cell => parseFloat(getComputedStyle(cell).fontSize)") >= 12
