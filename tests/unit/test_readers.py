import bz2
import csv
import gzip
import json
import lzma
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import openpyxl
import pyarrow
import pytest
import zstandard
from pyarrow import parquet

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.recipe.schema import Data
from tests.layouts import write_hub_dataset
from tests.reading import delimited, read

PAIRS = [
    ("One dog; a cat, too.", "Én hund; en katt, også."),
    ("NA", "null"),
    ("007", "0070"),
    ('He said "go', 'Han sa "gå'),
    ("The end.", "Slutt."),
]
EN, NO = ("".join(f"{pair[side]}\n" for pair in PAIRS) for side in (0, 1))
FILES = {"files": {"en": "a.en", "no": "a.no"}}


def write(folder, **files):
    for name, content in files.items():
        (folder / name.replace("_", ".")).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize(
    "english",
    [
        EN,
        "\ufeff" + EN,
        EN.replace("\n", "\r\n"),
        EN.rstrip("\n"),
        EN + "\n \n",
        *(EN.replace("One dog", f"One{brk}dog") for brk in ("\r", "\u2028", "\x85")),
    ],
)
def test_line_files_as_people_save_them(tmp_path, english):
    write(tmp_path, a_en=english, a_no=NO)
    assert read(tmp_path, FILES) == PAIRS


def test_a_blank_line_drops_its_pair_and_shifts_nothing(tmp_path):
    write(tmp_path, a_en=EN.replace("NA", " "), a_no=NO.replace("0070", ""))
    assert read(tmp_path, FILES) == [PAIRS[0], *PAIRS[3:]]
    assert read(tmp_path, FILES | {"lines": "0::2"}) == [PAIRS[0], PAIRS[4]]


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstandard)])
def test_compressed_files(tmp_path, suffix, module):
    write(tmp_path, **{f"a_en_{suffix}": module.compress(EN.encode()), "a_no": NO})
    assert read(tmp_path, {"files": {"en": f"a.en.{suffix}", "no": "a.no"}}) == PAIRS


@pytest.fixture
def served(tmp_path):
    write(tmp_path, a_en=EN, a_no=NO, a_en_gz=gzip.compress(EN.encode()))
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as zipped, tarfile.open(tmp_path / "all.tgz", "w:gz") as tarred:
        for name in ("a.en.gz", "a.no"):
            zipped.write(tmp_path / name, f"in/{name}")
            tarred.add(tmp_path / name, f"in/{name}")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("name", ["{}", "all.zip/in/{}", "all.tgz/in/{}", "zip://in/{}::all.zip"])
def test_archives_and_addresses(tmp_path, served, name):
    for root in (tmp_path, served):
        assert read(root, {"files": {"en": name.format("a.en.gz"), "no": name.format("a.no")}}) == PAIRS
        with pytest.raises(UsageError, match=r"absent\.no"):
            read(root, {"files": {"en": name.format("a.en.gz"), "no": name.format("absent.no")}})


def test_streaming_reads_an_address_without_the_cache(served):
    entries = Entries(Data(root=served, streaming=True, train=[{"files": {"en": "a.en.gz", "no": "a.no"}}]))
    assert list(map(tuple, entries.sources("train")[0].rows())) == PAIRS


TSV = "".join(f"{x}\t{y}\n" for x, y in PAIRS)
TABLES = {
    "plain.tsv": "en\tno\n" + TSV,
    "windows.tsv": "\ufeff EN \tNo\r\n" + TSV.replace("\n", "\r\n").replace("One dog", "One\rdog"),
    "titled.tsv": "Our corpus\n\nen\tno\n\n\t\n" + TSV.rstrip(),
    "spreadsheet.tsv": delimited([("en", "no"), *PAIRS], delimiter="\t"),
    "broken-cells.tsv": delimited(
        [("en", "no"), *((x.replace("; ", ";\n"), y.replace(" ", "\n")) for x, y in PAIRS)], delimiter="\t"
    ),
    "all-quoted.tsv": delimited([("en", "no"), *PAIRS], delimiter="\t", quoting=csv.QUOTE_ALL),
    "plain.csv": delimited([("en", "no"), *PAIRS]),
    "semicolon.csv": "sep=;\n" + delimited([("en", "no"), *PAIRS], delimiter=";"),
    "other-columns.csv": delimited(
        [
            ("id", "en", "src", "en_notes", "no"),
            *((n, x.replace("One ", "One\n"), "web", "", y) for n, (x, y) in enumerate(PAIRS)),
        ]
    ),
    "flat.jsonl": "".join(json.dumps({"id": 1, "en": x, "NO": y}) + "\n\n" for x, y in PAIRS),
    "nested.jsonl": "".join(
        json.dumps({"translation": row}) + "\n"
        for row in [{"en": "Alone.", "de": "Allein."}, *({"en": x, "no": y} for x, y in PAIRS)]
    ),
    "memory.tmx": "<tmx><header/><body>"
    + "".join(
        f'<tu><tuv xml:lang="EN-GB"><seg>{x}</seg></tuv><tuv xml:lang="no"><seg><hi>{y}</hi></seg></tuv></tu>'
        for x, y in PAIRS
    )
    + "</body></tmx>",
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(TABLES[name].encode())
    assert read(tmp_path, {"table": name}) == PAIRS


def test_named_columns_and_the_two_that_may_be_numbers(tmp_path):
    write(tmp_path, a_csv="No,id,en,de\n1,Anjing.,Dog.,Hund.\n", b_csv=" castellano ,RUNASIMI\nPerro.,Allqu.\n")
    assert Entries(Data(root=str(tmp_path), train=[{"table": "a.csv"}])).sources("train")[0].languages == [
        "id",
        "en",
        "de",
    ]
    assert read(tmp_path, {"table": "a.csv", "columns": {"id": "id", "en": "en"}}, ("id", "en")) == [
        ("Anjing.", "Dog.")
    ]
    assert read(tmp_path, {"table": "b.csv", "columns": {"es": "Castellano", "qu": "Runasimi"}}, ("es", "qu")) == [
        ("Perro.", "Allqu.")
    ]


def test_workbooks(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    for row in [["Our corpus"], [], [None, "EN", "no "], *([None, *pair] for pair in PAIRS), [None, 12, 12.5]]:
        (book["Pairs"] if "Pairs" in book else book.create_sheet("Pairs")).append(row)
    book.save(tmp_path / "one.xlsx")
    book.copy_worksheet(book["Pairs"])
    book.save(tmp_path / "two.xlsx")
    assert (
        read(tmp_path, {"table": "one.xlsx"})
        == read(tmp_path, {"table": "two.xlsx", "sheet": "pairs"})
        == [*PAIRS, ("12", "12.5")]
    )
    with pytest.raises(UsageError, match="Choose one with `sheet`"):
        read(tmp_path, {"table": "two.xlsx"})


@pytest.mark.parametrize("nested", [False, True])
def test_parquet_and_datasets(tmp_path, nested):
    rows = [{"en": x, "no": y} for x, y in [*PAIRS, ("Alone.", None)]]
    rows = [{"translation": row} for row in rows] if nested else rows
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    write_hub_dataset(tmp_path / "hub", {"en-no": {"test": rows}})
    assert read(tmp_path, {"table": "a.parquet"}) == read(tmp_path, {"dataset": "hub", "config": "en-no"}) == PAIRS


def test_one_config_a_language_is_joined_by_id(tmp_path):
    english, norwegian = ([{"id": n, "text": pair[side]} for n, pair in enumerate(PAIRS)] for side in (0, 1))
    write_hub_dataset(
        tmp_path / "flores", {"eng_Latn": {"devtest": english}, "nob_Latn": {"devtest": norwegian[:0:-1]}}
    )
    assert (
        read(tmp_path, {"dataset": "flores", "configs": {"en": "eng_Latn", "no": "nob_Latn"}, "split": "devtest"})
        == PAIRS[1:]
    )


def test_iwslt_layouts(tmp_path):
    for code, text in (("en", "Salt & pepper <3"), ("no", "Salt &amp; pepper")):
        (tmp_path / f"train.tags.en-no.{code}").write_text(
            '<doc docid="1">\n<url>x</url>\n' * (1 + (code == "en")) + f" {text}\n</doc>\n"
        )
        (tmp_path / f"dev.{code}.xml").write_text(
            f'<mteval>\n<title>x</title>\n<seg id="1"> {text} </seg>\n</mteval>\n'
        )
    assert read(tmp_path, {"files": {code: f"train.tags.en-no.{code}" for code in ("en", "no")}}) == [
        ("Salt & pepper <3", "Salt & pepper")
    ]
    assert read(tmp_path, {"files": {code: f"dev.{code}.xml" for code in ("en", "no")}}) == [
        ("Salt & pepper <3", "Salt & pepper")
    ]


@pytest.mark.parametrize(
    ("files", "entry", "message"),
    [
        ({"a_en": EN + "More.\n", "a_no": NO}, FILES, r"a\.en has 6 lines, .*a\.no has 5 lines"),
        (
            {"a_en": EN, "a_no": NO.replace("Én", "En").replace("også", "ogs").encode("latin-1")},
            FILES,
            r"a\.no, line 4: this is not UTF-8",
        ),
        ({"a_en": EN.encode("utf-16-le"), "a_no": NO}, FILES, r"a\.en, line 1: this is not UTF-8"),
        ({"a_en": EN.replace("\n", "\r"), "a_no": NO.replace("\n", "\r")}, FILES, "CR alone"),
        ({"a_en": "a\n\nb\nc\n", "a_no": "A\nB\nC\n\n\n"}, FILES, "4 lines, .* 5 lines.*Line 2 is the first"),
        ({"a_en": "a\n\nb\nc\n", "a_no": "A\nB\n\nC\n\n"}, FILES, "4 lines, .* 5 lines"),
        ({"a_en": "a\nb\n\n", "a_no": "A\nB\nC\n\n"}, FILES, "3 lines, .* 4 lines"),
        ({"a_jsonl": '{"en": "a", "no": "b \\ud83d"}'}, {"table": "a.jsonl"}, "row 1: .*ud83d.* lone surrogate"),
        (
            {"a_tmx": '<?xml version="1.0" encoding="Shift_JIS"?><tmx>犬</tmx>'.encode("shift_jis")},
            {"table": "a.tmx"},
            "Save it as UTF-8",
        ),
        ({"a_tmx": '<?xml version="1.0" encoding="none"?><tmx/>'}, {"table": "a.tmx"}, "Save it as UTF-8"),
        ({"a_en": EN}, FILES, r"a\.no does not exist"),
        ({"a_en": "", "a_no": ""}, FILES, r"empty: .*a\.en"),
        ({"a_en": "x" * 1_000_001, "a_no": NO}, FILES, r"a\.en, line 1: over 1,000,000 bytes"),
        (
            {"a_gz": gzip.compress(EN.encode())[:-9], "a_no": NO},
            {"files": {"en": "a.gz", "no": "a.no"}},
            r"Can't read .*a\.gz",
        ),
        ({"a_tsv": "en\tno\n" + TSV}, {"table": "a.tsv", "columns": {"en": "en", "no": "Norsk"}}, "no column 'Norsk'"),
        ({"a_tsv": TSV}, {"table": "a.tsv"}, "too few columns named by a language code"),
        ({"a_tsv": "en\tno\na\tb\tc\n"}, {"table": "a.tsv"}, "line 2: 3 cells"),
        ({"a_csv": 'en,no\na,b\n"c,d\ne,f\n'}, {"table": "a.csv"}, "line 3: a quote is unbalanced"),
        ({"a_csv": "en,no,EN\na,b,c\n"}, {"table": "a.csv"}, "2 columns for 'en'"),
        ({"a_jsonl": '{"en": "a", "no": "b"}\n{"en": \n'}, {"table": "a.jsonl"}, "line 2: not a JSON object"),
        ({"a_tmx": "<tmx><body>\n<tu></body>"}, {"table": "a.tmx"}, "line 2: not valid TMX"),
        ({"a_tmx": '<!DOCTYPE tmx SYSTEM "a.dtd"><tmx><tu>&nbsp;</tu></tmx>'}, {"table": "a.tmx"}, "&nbsp; is not"),
        ({"a_xlsx": "text"}, {"table": "a.xlsx"}, r"Can't read .*a\.xlsx"),
        ({"a_parquet": "text"}, {"table": "a.parquet"}, "not a whole Parquet"),
        ({"a_en": EN, "a_no": NO}, FILES | {"directions": [["en", "de"]]}, "directions names 'de'"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, files, entry, message):
    write(tmp_path, **files)
    with pytest.raises(UsageError, match=message):
        read(tmp_path, entry)


def test_a_changed_file_is_noticed(tmp_path):
    write(tmp_path, a_en=EN, a_no=NO)
    read(tmp_path, FILES)
    write(tmp_path, a_en=EN.replace("dog", "fox"))
    assert read(tmp_path, FILES)[0][0].startswith("One fox")


def test_quotes_that_open_and_close_in_different_rows_of_a_tsv_stay_text(tmp_path):
    rows = [("He said:", '"Gå'), ('home now"', 'hjem nå"'), ('"Yes', "Ja"), ('or no"', "eller nei")]
    write(tmp_path, a_tsv="en\tno\n" + "".join(f"{x}\t{y}\n" for x, y in rows))
    assert read(tmp_path, {"table": "a.tsv"}) == rows
