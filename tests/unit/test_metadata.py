"""The stored form of a model's metadata."""

import json
from dataclasses import FrozenInstanceError

import pytest

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.metadata import ModelMetadata

FIRST = {
    "format": 1,
    "scheme": "source_tag",
    "languages": {"de": "__de__", "en": "__en__"},
    "directions": [["de", "en"]],
    "base_model": None,
}


def test_format_1_opens_and_is_written_as_format_2():
    metadata = ModelMetadata.from_dict(FIRST)
    assert metadata == ModelMetadata("source_tag", FIRST["languages"], (("de", "en"),))
    assert metadata.to_dict() == FIRST | {"format": 2}
    with pytest.raises(FrozenInstanceError):
        metadata.directions = ()


def test_every_field_survives_json():
    metadata = ModelMetadata(
        scheme="causal",
        languages={"pt-BR": "Brazilian Portuguese"},
        directions=(("de", "pt-BR"),),
        base_model="someone/model",
        joined=(("de", "pt-BR"),),
        prompt="{target_language}: {text}",
        chat=True,
        formality=("de",),
        routes={("pt-BR", "de"): ("en",), ("de", "pt-BR"): ()},
        unusable=(("de", "pt-BR"),),
        reads=("nl",),
        retained=("it",),
        monolingual=("de",),
        methods=("ot",),
        added_letters={"de": "Ö"},
        trimmed_to=("de", "pt-BR"),
        from_scratch=True,
        license="other",
        license_name="own-terms",
        license_link="LICENSE",
    )
    assert all(vars(metadata).values())
    assert ModelMetadata.from_dict(json.loads(json.dumps(metadata.to_dict()))) == metadata


def test_a_newer_format_is_refused():
    with pytest.raises(UsageError, match="newer hf-zeroshot"):
        ModelMetadata.from_dict(FIRST | {"format": 3})
