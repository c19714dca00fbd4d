import pytest

from hf_zeroshot.errors import UsageError
from hf_zeroshot.languages import direction_kind, pivot_route
from hf_zeroshot.recipe import dump_recipe, load_recipe


@pytest.fixture
def load(tmp_path):
    def from_text(text, *overrides):
        (tmp_path / "mine.yaml").write_bytes(text.encode())
        return load_recipe(tmp_path / "mine.yaml", overrides)

    return from_text


def test_extends_merges_mappings_and_overrides_reach_into_lists(load, tmp_path):
    (tmp_path / "base.yaml").write_text(
        "name: base\ntraining: {seed: 1, max_steps: 5}\ndata: {train: [{table: a.tsv}]}"
    )
    recipe = load("extends: base.yaml\ntraining: {seed: 2}", "data.train.0.lines=0:30", "model.config.dropout=3e-1")
    assert (recipe.name, recipe.training, recipe.model.config) == (
        "mine",
        {"seed": 2, "max_steps": 5},
        {"dropout": 0.3},
    )
    assert recipe.data.train[0].line_slice == slice(0, 30)


def test_choices_may_have_capitals_and_numbers_may_be_quoted(load):
    typed = load("model: {architecture: mBART, config: {d_model: '64', dropout: '0.1', activation_function: relu}}")
    assert typed == load("model: {architecture: mbart, config: {d_model: 64, dropout: 0.1, activation_function: relu}}")


def test_a_recipe_as_people_type_it_survives_a_round_trip_without_its_token(load):
    recipe = load(
        "\ufeffdata:\r\n  train:\r\n  - files: {EN: a, no: b}\r\n    directions: [[no, en], en-no]\r\n"
        "training: {save_strategy: no, hub_token: hf_secret}\r\n"
    )
    assert recipe.data.train[0].files == {"en": "a", "no": "b"} and recipe.data.train[0].directions == [
        ("no", "en"),
        ("en", "no"),
    ]
    again = load(dump_recipe(recipe))
    assert again.data == recipe.data and again.training == {"save_strategy": "no"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: {}", "unknown key 'modle'. Did you mean 'model'"),
        ("data: {train: [{file: {}}]}", r"data\.train\.0: unknown key 'file'. Did you mean 'files'"),
        ("data: {train: [{files: {german: a}}]}", "'german' is not a language code"),
        ("data: {train: [{table: a, dataset: b}]}", "exactly one of"),
        ("data: {train: [{table: a, lines: '::0'}]}", "not a forward slice"),
        ("data: {test: [{table: a, name: ../out}]}", r"data\.test\.0\.name"),
        ("data: {}\ndata: {}", "duplicate key"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: absent.yaml", r"absent\.yaml is not a file"),
        ("- a list", "not a recipe"),
        ("#" * 1_000_001, "larger than a recipe may be"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "fewer YAML aliases",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_name_the_cause(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(text)


def test_routes_follow_the_shortest_chain_of_trained_directions():
    links = [("nl", "de"), ("de", "en"), ("en", "it"), ("it", "ro")]
    trained = links + [link[::-1] for link in links]
    assert pivot_route(("nl", "ro"), trained) == ["de", "en", "it"]
    assert pivot_route(("de", "it"), [*trained, ("de", "ar"), ("ar", "it")]) == ["en"]
    assert pivot_route(("ro", "nl"), links) is None
    assert [direction_kind(d, trained) for d in (("nl", "de"), ("nl", "it"), ("nl", "ja"))] == [
        "supervised",
        "zero_shot",
        "retained",
    ]
