"""A source that commit 9c5e91a built and stamped still opens. The files in stamped/ are never written again."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest

from tests.support import tokenizers
from turnpack import ChatFormat, Recipe
from turnpack.recipe import stamps

SAMPLE = Path(__file__).parent / "stamped"
TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}</s>{% endfor %}{{ '<a>' * add_generation_prompt }}"


def pretend(folder, patch):
    """Puts the sample's model into the Hub's cache, and gives the list of the models loaded."""
    loads, config = [], str(folder / "snapshot/tokenizer_config.json")
    for name in "try_to_load_from_cache", "hf_hub_download":
        patch.setattr(huggingface_hub, name, lambda *_, **__: config)
    patch.setattr(ChatFormat, "from_pretrained", lambda name, **_: loads.append(name) or tokenizers.custom(TEMPLATE))
    return loads


@pytest.mark.parametrize(("version", "loaded"), [("1.0", []), ("1.1", ["some/model"])])
def test_the_stamp_spares_loading_the_model_until_a_library_is_upgraded(version, loaded, tmp_path, monkeypatch):
    folder = shutil.copytree(SAMPLE, tmp_path / "run")
    loads = pretend(folder, monkeypatch)
    monkeypatch.setattr(stamps, "_version", lambda _package: version)
    corpus = Recipe.from_file(folder / "run.yaml").build().train
    assert [example.tokens.tolist() for example in corpus] == json.loads((SAMPLE / "tokens.json").read_text())
    assert loads == loaded
