"""What the data cache keeps, and what the readers refuse to spend time or memory on."""

import os
import shutil
import subprocess
import sys
import time
import zipfile

import datasets
import openpyxl
import pytest

from hf_zeroshot.common.cache import cached_folder, sweep
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.recipe.schema import Data
from tests.layouts import write_hub_dataset
from tests.reading import read


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache" / "hf_zeroshot"


def test_a_touched_or_copied_file_adds_nothing_and_is_warned_of_under_its_own_name(tmp_path, cache, caplog):
    (tmp_path / "a.tsv").write_text("en\tde\nOne.\tEins.\nTwo.\t#N/A\n")
    Entries(Data(root=str(tmp_path), train=[{"table": "a.tsv"}])).stored("train")
    before = set(cache.iterdir())
    os.utime(tmp_path / "a.tsv", (1, 1))
    shutil.copy(tmp_path / "a.tsv", tmp_path / "b.tsv")
    Entries(Data(root=str(tmp_path), train=[{"table": "a.tsv"}, {"table": "b.tsv"}])).stored("train")
    assert set(cache.iterdir()) == before and "b.tsv, line 3" in caplog.messages[-1]


def test_a_sweep_removes_what_a_killed_run_left_and_what_is_stale_but_nothing_in_use(cache):
    for key in ("stale", "used again"):
        os.utime(cached_folder(key, lambda folder: None), (time.time() - 31 * 24 * 3600,) * 2)
    cached_folder("used again", None)
    (cache / "killed.unfinished").mkdir()
    holding = (
        "import fcntl, sys; fcntl.flock(file := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(flush=True); input()"
    )
    arguments = [sys.executable, "-c", holding, cache / "killed.lock"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        sweep(cache)
        assert {path.name for path in cache.iterdir()} == {"used again", "killed.unfinished", "killed.lock"}
        writer.kill()
    cached_folder("being written", lambda folder: sweep(cache))
    assert {path.name for path in cache.iterdir()} == {"used again", "being written"}


def test_a_test_split_is_read_without_the_training_split(tmp_path, cache):
    rows = [{"en": "One.", "no": "En."}]
    write_hub_dataset(tmp_path / "hub", {"en-no": {"train": rows, "test": rows}})
    (tmp_path / "hub" / "en-no" / "train-00000-of-00001.parquet").write_text("Reading this would fail.")
    for split in ("test", "test[:1]"):
        assert read(tmp_path, {"dataset": "hub", "config": "en-no", "split": split}) == [("One.", "En.")]
    with pytest.raises(UsageError, match="Can't open the dataset"):
        read(tmp_path, {"dataset": "hub", "config": "en-no", "split": "train"})


def workbook(rows):
    book = openpyxl.Workbook()
    for row in [("en", "no"), *rows]:
        book.active.append(row)
    return book


def test_a_workbook_drops_no_sheet_and_no_formula_in_silence(tmp_path, caplog):
    book = workbook([("One.", "En."), ("Two.", '="To"&"."')])
    book.create_sheet("More").append(("Three.", "Tre."))
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path, {"table": "a.xlsx"}) == [("One.", "En.")]
    assert "and not More" in caplog.messages[0] and "line 3: a formula was never computed" in caplog.messages[1]


def test_a_formatted_cell_in_the_last_row_and_column_changes_nothing(tmp_path):
    book = workbook([("One.", "En.")])
    book.active["XFD1"].number_format = book.active["XFD1048576"].number_format = "0%"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path, {"table": "a.xlsx"}) == [("One.", "En.")]


def test_a_workbook_that_unpacks_to_far_more_than_its_size_is_refused(tmp_path):
    workbook([]).save(tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings2.xml", "<si/>" * 3_000_000)
    with pytest.raises(UsageError, match=r"unpacks to 15 MB.*Save the sheet as CSV"):
        read(tmp_path, {"table": "a.xlsx"})
