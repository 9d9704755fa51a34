import pytest

from turnpack import ChatFormat


@pytest.mark.parametrize("files", [[], ["config.json", "model.safetensors"], ["config.json", "tokenizer_config.json"]])
def test_a_folder_with_no_tokenizer_says_so(tmp_path, files):
    for name in files:
        (tmp_path / name).write_text('{"model_type": "gpt2"}')
    with pytest.raises(ValueError, match=r"has no tokenizer.*the model that it was trained from"):
        ChatFormat.from_pretrained(tmp_path)


def test_a_folder_above_the_tokenizers_names_the_right_one(tmp_path):
    (tmp_path / "final").mkdir()
    (tmp_path / "final" / "tokenizer.json").touch()
    with pytest.raises(ValueError, match="final instead"):
        ChatFormat.from_pretrained(tmp_path)
