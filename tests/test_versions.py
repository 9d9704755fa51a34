"""What must hold on every version that pyproject.toml admits. Each is compared with its own `apply_chat_template`."""

import json
import re
import tomllib
from pathlib import Path

import datasets
import pytest
import transformers
from click.testing import CliRunner
from packaging.requirements import Requirement
from packaging.version import Version

import turnpack
from tests.support import images, models, tokenizers
from tests.support.masks import TOOLS, answer, calling, exchanges, result, trained, user
from turnpack.cli.main import main

ROOT = Path(__file__).parents[1]
CHATS = ROOT / "examples" / "chats.jsonl"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
ADMITTED = {requirement.name: requirement.specifier for requirement in map(Requirement, PROJECT["dependencies"])}
PLAIN = [
    {"messages": row["messages"]}
    for row in map(json.loads, CHATS.read_text("utf-8").splitlines())
    if all(message.keys() == {"role", "content"} for message in row["messages"])
] + [exchanges("What is 1234 +  56?\n\n", " It's 1290, été 你好.")]


def reference(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def pinned(name):
    lines = (ROOT / ".ci" / "versions" / f"{name}.txt").read_text("utf-8").splitlines()
    return dict(line.split("==") for line in lines if "==" in line)


@pytest.mark.parametrize(
    ("package", "version"),
    [
        ("transformers", "5.21.1"),  # Megatron-Bridge 0.8
        ("transformers", "5.20.1"),  # Axolotl 0.21
        ("transformers", "5.10.4"),  # verl 0.9
        ("transformers", "5.6.0"),  # LLaMA-Factory 0.9
        ("datasets", "4.0.0"),  # LLaMA-Factory 0.9
    ],
)
def test_the_requirements_admit_the_trainers_pins(package, version):
    assert version in ADMITTED[package]


def test_the_oldest_versions_that_are_tested_are_the_lowest_that_are_admitted():
    for package, version in pinned("oldest").items():
        for bound in ADMITTED.get(package, ()):
            floor = Version(bound.version).release
            assert Version(version).release[: len(floor)] == floor, package


def test_the_page_of_versions_names_those_that_are_tested():
    page = (ROOT / "docs" / "versions.md").read_text("utf-8")
    for pins in pinned("oldest"), pinned("bridge"):
        assert [version for name, version in pins.items() if name in ADMITTED and version not in page] == []


@pytest.mark.parametrize("workers", [1, 2])
def test_a_hub_models_ids_are_those_of_apply_chat_template(workers, tmp_path):
    chat = turnpack.ChatFormat.from_pretrained(models.SMOLLM)
    turnpack.prepare(PLAIN, chat, out=tmp_path, workers=workers)
    for row, example in zip(PLAIN, turnpack.Corpus.open(tmp_path), strict=True):
        assert example.tokens.tolist() == reference(chat.tokenizer, row["messages"])
        answers = [message["content"] for message in row["messages"] if message["role"] == "assistant"]
        assert trained(example, chat) == [text + "<|im_end|>" for text in answers]


@pytest.mark.parametrize("kind", [tokenizers.merging, tokenizers.sentencepiece])
@pytest.mark.parametrize("name", ["qwen3", "llama3_1"])
def test_a_tool_calls_ids_are_those_of_apply_chat_template(kind, name):
    tokenizer = kind(models.template(name))
    messages = [user("red?"), calling({"port": "hello"}), result("ebb"), answer("red")]
    example = turnpack.encode({"messages": messages, "tools": TOOLS}, turnpack.ChatFormat(tokenizer))
    assert example.tokens.tolist() == reference(tokenizer, messages, tools=TOOLS)


@pytest.mark.parametrize("form", ["memory", "saved", "parquet", "card"])
def test_a_dataset_gives_its_rows(form, tmp_path):
    data = datasets.Dataset.from_list(PLAIN)
    if form == "saved":
        data.save_to_disk(tmp_path)
    elif form != "memory":
        data.to_parquet(tmp_path / "rows.parquet")
    if form == "card":
        (tmp_path / "README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: rows.parquet\n---\n")
    corpus = turnpack.prepare(data if form == "memory" else tmp_path, models.chat(), out=tmp_path / "prepared")
    assert list(corpus.lengths) == [len(reference(models.chat().tokenizer, row["messages"])) for row in PLAIN]


def test_a_processor_serves_text_and_images_or_names_the_version_that_they_need():
    processor = transformers.AutoProcessor.from_pretrained(models.SMOLVLM, do_image_splitting=False)
    processor.chat_template = "Note. " + processor.chat_template  # unlike its tokenizer's
    chat = turnpack.ChatFormat(processor)

    def check(row):
        expected = processor.apply_chat_template(row["messages"], tokenize=True, return_dict=True)["input_ids"][0]
        assert turnpack.prepare([row], chat)[0].tokens.tolist() == list(expected)

    check(images.image_row())
    if Version(transformers.__version__) >= Version("5.15"):
        check(images.image_row(images.drawing()))
    else:
        with pytest.raises(turnpack.TemplateError, match=rf"{re.escape(transformers.__version__)}.*transformers>=5"):
            check(images.image_row(images.drawing()))


def test_the_command_runs():
    command = ["stats", str(CHATS), "--model", models.SMOLLM, "--seq-len", "256"]
    assert "40 rows read" in CliRunner().invoke(main, command, catch_exceptions=False).stdout
