"""Stand-ins in the exact layouts of corpora that are too large to test with."""

import gzip
import json
import zipfile
from itertools import combinations, permutations

import pyarrow
from pyarrow import parquet


def sentences(language, split, count):
    return [f"{language}word{n} {split} {language}text" for n in range(count)]


def write_hub_dataset(folder, configs):
    """{config: {split: rows}}"""
    for config, splits in configs.items():
        (folder / config).mkdir(parents=True)
        for split, rows in splits.items():
            parquet.write_table(pyarrow.Table.from_pylist(rows), folder / config / f"{split}-00000-of-00001.parquet")
    listed = [
        {"config_name": config, "data_files": [{"split": split, "path": f"{config}/{split}-*"} for split in splits]}
        for config, splits in configs.items()
    ]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(listed)}\n---\n")


def write_iwslt(folder):
    stem = "DeEnItNlRo-DeEnItNlRo"
    with zipfile.ZipFile(folder / f"{stem}.zip", "w") as archive:
        for pair in permutations(["de", "en", "it", "nl", "ro"], 2):
            for language in pair:
                text = "\n".join(['<doc docid="1">', "<talkid>1</talkid>", *sentences(language, "train", 12), "</doc>"])
                archive.writestr(f"{stem}/train.tags.{'-'.join(pair)}.{language}", text)
                for split in ("dev2010", "tst2010"):
                    segments = [f'<seg id="{n}"> {line} </seg>' for n, line in enumerate(sentences(language, split, 2))]
                    archive.writestr(
                        f"{stem}/IWSLT17.TED.{split}.{'-'.join(pair)}.{language}.xml",
                        "\n".join(["<mteval>", *segments, "</mteval>"]),
                    )
    return folder / f"{stem}.zip" / stem


def write_pc6(folder):
    def write(name, lines):
        (folder / name).write_text("\n".join(lines))

    for language in ("en", "kk", "tr", "ro", "cs", "ru"):
        for split in ("valid", "test"):
            write(f"{split}.{language}", sentences(language, split, 2))
        for side in ("en", language):
            write(f"train.en-{language}.{side}", sentences(side, "train", 4 if language == "kk" else 40))
    return folder


def write_opus(folder):
    configs = {
        "-".join(pair): {
            split: [
                {"translation": dict(zip(pair, row, strict=True))}
                for row in zip(*(sentences(side, split, 2) for side in pair), strict=True)
            ]
            for split in (("train", "validation", "test") if "en" in pair else ("test",))
        }
        for pair in combinations(["ar", "de", "en", "fr", "nl", "ru", "zh"], 2)
    }
    write_hub_dataset(folder / "Helsinki-NLP" / "opus-100", configs)
    return folder


def write_godot(folder):
    for language in ("de", "fr", "es"):
        pairs = zip(sentences("en", "ui", 520), sentences(language, "ui", 520), strict=True)
        entries = "".join(f'\nmsgid "{english}"\nmsgstr "{translation}"\n' for english, translation in pairs)
        (folder / f"{language}.po").write_text(f'msgid ""\nmsgstr "Language: {language}\\n"\n{entries}')
    return folder


def write_tatoeba(folder):
    for pair in combinations(["deu", "eng", "fra", "rus", "spa"], 2):
        (folder / (name := "-".join(pair))).mkdir()
        for side in pair:
            (folder / name / f"tatoeba-test-v2021-08-07.{side}").write_text("\n".join(sentences(side, name, 30)))
    return folder


def write_multi30k(folder):
    for language in ("en", "de", "fr", "cs"):
        for split, count in (("train", 60), ("val", 2), ("test_2016_flickr", 2)):
            (folder / f"{split}.{language}.gz").write_bytes(
                gzip.compress("\n".join(sentences(language, split[:4], count)).encode())
            )
    return folder
