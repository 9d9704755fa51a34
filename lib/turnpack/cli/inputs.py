"""What DATA and --model stand for. All that can be checked without loading the model is checked here."""

import functools
import os
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import turnpack
from turnpack.cli.terminal import RECIPE_IN_USE, for_terminal
from turnpack.fields import require_extra_name
from turnpack.options import ChatOptions, ReadOptions
from turnpack.read.names import EXTENSION, is_hub_name, is_url
from turnpack.signatures import declared
from turnpack.stores.urls import without_secrets

if TYPE_CHECKING:
    from turnpack import ChatFormat, Corpus, Recipe
    from turnpack.read.row_blocks import Reader

_ON_THE_HUB = {"model": ("tokenizer_config.json", "config.json"), "dataset": (".gitattributes", "README.md")}


@dataclass(frozen=True)
class Model:
    """A model's name or folder, and the options of its ChatFormat."""

    name: str
    options: Mapping[str, Any]

    @functools.cached_property
    def chat(self) -> "ChatFormat":
        return turnpack.ChatFormat.from_pretrained(self.name, **self.options)


@dataclass(frozen=True)
class Rows:
    """Data that is opened but not read yet, and the arguments of `prepare` for it."""

    reader: "Reader"
    model: Model
    options: Mapping[str, Any]

    @property
    def chat(self) -> "ChatFormat":
        return self.model.chat

    def prepare(self, **more: Any) -> "Corpus":
        return turnpack.prepare(self.reader, self.chat, **{**self.options, **more})


@dataclass(frozen=True)
class Prepared:
    """A prepared folder. Its examples are ids, which only the model that it was prepared for can turn into text."""

    folder: str
    model: Model | None

    @functools.cached_property
    def corpus(self) -> "Corpus":
        return turnpack.Corpus.open(self.folder)

    @functools.cached_property
    def chat(self) -> "ChatFormat":
        if self.model is None:
            raise click.UsageError(f"{self.folder} holds token ids. Give the --model that it was prepared for.")
        self.corpus.check_vocabulary(self.model.chat, "--model")
        return self.model.chat


def take_input(options: dict[str, Any], own: Collection[str]) -> "Rows | Prepared | Recipe":
    """A recipe, a prepared folder or rows. Building the recipe changes nothing that is stored.

    `own` names the flags that the command takes with any of them.
    """
    data = options["data"]
    if any(map(turnpack.Recipe.is_recipe_file, data)):
        if len(data) > 1:
            raise click.UsageError("A recipe names its own data. Give one recipe, and nothing else.")
        _refuse_flags([*own, "trust_remote_code"], f"{data[0]} is a recipe. Set {{name}} there, instead of {{flag}}.")
        return _recipe_as_built(data[0], options["trust_remote_code"])
    if len(data) == 1 and _is_prepared(data[0]):
        advice = f"{data[0]} is prepared already. Give {{flag}} to `turnpack prepare`."
        _refuse_flags([*own, "model", "trust_remote_code"], advice)
        return Prepared(data[0], take_model(options) if options["model"] else None)
    return take_rows(options)


def tokenizer_of(given: "Rows | Prepared | Recipe") -> Any:
    """What turns its ids into text."""
    from turnpack.recipe.recipe import decoder_of

    return given.chat.tokenizer if isinstance(given, Rows | Prepared) else decoder_of(given)


def open_recipe(path: str, trust_remote_code: bool) -> "Recipe":
    if EXTENSION.search(path):
        raise click.UsageError(f"{path} is data, and a recipe is a YAML file. For one source, use `turnpack prepare`.")
    click.get_current_context().meta[RECIPE_IN_USE] = True
    return turnpack.Recipe.from_file(path, trust_remote_code=trust_remote_code)


def _recipe_as_built(path: str, trust_remote_code: bool) -> "Recipe":
    from turnpack.recipe.recipe import as_built

    context = click.get_current_context()
    context.meta[RECIPE_IN_USE] = True
    recipe, remarks = as_built(path, trust_remote_code, context.with_resource(tempfile.TemporaryDirectory()))
    click.echo(for_terminal("\n".join(remarks)), err=True)
    return recipe


def take_rows(options: dict[str, Any]) -> Rows:
    """A shell expands a glob into several arguments. With none, a named maker reads its own data set."""
    from turnpack.formats.makers import Reshape
    from turnpack.read.names import refuse_held_out
    from turnpack.read.open_rows import open_rows

    given = options.pop("data")
    if any(map(turnpack.Recipe.is_recipe_file, given)):
        raise click.UsageError("That is a recipe. `turnpack build` prepares it.")
    if len(given) == 1:
        _refuse_several_prepared(given[0])
        _require_on_hub(given[0], "dataset")
    Reshape(options["maker"], options["columns"])
    turnpack.Normalize(roles=options["roles"])
    for name in options["extras"]:
        require_extra_name(name)
    if given[1:] and options["split"] is None:  # as for the glob that they may have come from
        refuse_held_out(list(map(without_secrets, given)))
    data = given[0] if len(given) == 1 else list(given) or None
    reader = open_rows(data, **{name: options[name] for name in (*declared(ReadOptions), "group_by")})
    return Rows(reader, take_model(options), options)


def take_model(options: dict[str, Any]) -> Model:
    """Takes the model's options out of `options`, which leaves those of `prepare`."""
    from turnpack.chat.loading import require_tokenizer

    if (name := options.pop("model")) is None:
        raise click.UsageError("Missing option '--model'.")
    require_tokenizer(name := os.path.expanduser(name))
    _require_on_hub(name, "model")
    given = {
        key: value for key in (*declared(ChatOptions), "trust_remote_code") if (value := options.pop(key)) is not None
    }
    template = given.get("template", "")
    if not ("{{" in template or "{%" in template) and {".", "/"} & set(template):
        given["template"] = os.path.expanduser(template)
        if not os.path.isfile(given["template"]):
            raise FileNotFoundError(f"--template is {template!r}, but there is no such file. Check the path.")
    return Model(name, given)


def _refuse_flags(allowed: Collection[str], advice: str) -> None:
    """A flag that would be ignored is a mistake."""
    context = click.get_current_context()
    for option in context.command.params:
        given = context.get_parameter_source(option.name or "") is click.core.ParameterSource.COMMANDLINE
        if given and isinstance(option, click.Option) and option.name not in allowed:
            raise click.UsageError(advice.replace("{name}", f"`{option.name}`").replace("{flag}", option.opts[0]))


def _is_prepared(location: str) -> bool:
    """Data may come with a manifest.json of its own, so this looks inside."""
    from turnpack.read.files import File
    from turnpack.stores import files as stores

    fs, path = stores.file_system(os.path.expanduser(location))
    manifest = f"{path.rstrip('/')}/manifest.json"
    if EXTENSION.search(without_secrets(path)) or stores.type_of(fs, manifest) != "file":
        return False
    return b'"turnpack corpus"' in File(fs, manifest, without_secrets(manifest)).head()[:200]


def _refuse_several_prepared(location: str) -> None:
    folder = Path(location).expanduser()
    inner = sorted(folder.glob("[!.]*")) if not is_url(location) and folder.is_dir() else []
    if inner and all(_is_prepared(str(path)) for path in inner):
        raise ValueError(f"{location} holds prepared folders. Give one of them, such as {inner[0]}, or their recipe.")


def _require_on_hub(name: str, kind: str) -> None:
    """`data/chts` may be a Hub name or a slip of the finger. The Hub's client tells long before `datasets` would."""
    owner, slash, _ = name.partition("/")
    if not is_hub_name(name) or (slash and not os.path.isdir(owner)):
        return
    from huggingface_hub import constants, errors, file_exists

    if Path(constants.HF_HUB_CACHE, f"{kind}s--{name.replace('/', '--')}").exists():
        return
    try:
        found = any(file_exists(name, file, repo_type=kind) for file in _ON_THE_HUB[kind])
    except errors.GatedRepoError:
        found = True
    except Exception as error:  # the errors of a Hub that cannot be reached differ between the client's versions
        why = type(error).__name__
        raise FileNotFoundError(f"{name} is no file or folder, and asking the Hub failed ({why}). Check it.") from error
    if not found:
        raise FileNotFoundError(f"{name} is no file or folder, and was not found on the Hub. Check the path.")
