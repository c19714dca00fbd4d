import sys

import pytest

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.recipe.files import imported

LEAVES_A_MARK = "open('ran', 'w').close()\ndef score(): return 7\n"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    search_path = sys.path[:]
    yield
    assert sys.path == search_path
    for name in ("mine", "pulled", "pulled.mine"):
        sys.modules.pop(name, None)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_function_comes_from_the_working_folder(tmp_path):
    write(tmp_path, {"mine.py": LEAVES_A_MARK, "config.json": "{}"})
    assert imported("key", "mine:score")() == imported("key", "mine.score")() == 7
    assert imported("key", len) is len


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent:f", "No module"), ("json:absent", "absent"), ("math:pi", "not a function"), ("mine:f", "SyntaxError")],
)
def test_a_mistake_names_its_setting_and_cause(tmp_path, name, cause):
    write(tmp_path, {"mine.py": "def ("})
    with pytest.raises(UsageError, match=f"^key: .*{cause}"):
        imported("key", name)


@pytest.mark.parametrize(
    ("working_folder", "module", "name"),
    [
        ("pulled", "pulled/mine.py", "mine:score"),
        ("pulled/code", "pulled/code/mine.py", "mine:score"),
        (".", "pulled/mine.py", "pulled.mine:score"),
        (".", "pulled/__init__.py", "pulled:score"),
        ("models--a--b/snapshots/0", "models--a--b/snapshots/0/mine.py", "mine:score"),
    ],
)
def test_nothing_in_a_models_folder_is_run(tmp_path, monkeypatch, working_folder, module, name):
    write(tmp_path, {"pulled/config.json": "{}", "pulled/model.safetensors": "", module: LEAVES_A_MARK})
    monkeypatch.chdir(tmp_path / working_folder)
    with monkeypatch.context() as as_python_m, pytest.raises(UsageError, match="a model's folder"):
        as_python_m.syspath_prepend(tmp_path / working_folder)
        imported("key", name)
    assert not list(tmp_path.rglob("ran"))
