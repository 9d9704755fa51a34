"""Recipe: the calls that a file's sections stand for."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import turnpack
from turnpack.errors import DataError, Explanation, respelled
from turnpack.options import SplitCall
from turnpack.read.names import is_url
from turnpack.recipe.document import read_document
from turnpack.recipe.references import loaded, source_folder
from turnpack.recipe.sections import Arguments, Sections, as_key, keys_of, read_sections

if TYPE_CHECKING:
    from turnpack import Batches, ChatFormat, Corpus, Decontaminate
    from turnpack.corpus.split import Splits
    from turnpack.recipe.parts import CorpusFolder
    from turnpack.recipe.stamps import Model


class Recipe:
    """A run's data, from one YAML file whose keys are the arguments of the library's own functions.

    `Recipe.from_file` makes it. docs/recipes.md describes the file.
    """

    def __init__(self, file: str, sections: Sections) -> None:
        self._file, self._sections = file, sections

    @staticmethod
    def from_file(path: str | os.PathLike[str], *, trust_remote_code: bool = False) -> "Recipe":
        """Reads the file and checks its keys, values and paths. It loads no model, and runs none of the user's code.

        A fault is a `DataError` that names its line. The file cannot allow a model's own code to run: only
        `trust_remote_code` here can.
        """
        return Recipe(os.fspath(path), read_sections(read_document(path), trust_remote_code))

    @staticmethod
    def is_recipe_file(path: object) -> bool:
        """Whether a path names a recipe and not data, which its ending tells."""
        return isinstance(path, str | os.PathLike) and os.fspath(path).lower().endswith((".yaml", ".yml"))

    @property
    def sources(self) -> Mapping[str, Mapping[str, Any]]:
        """The arguments of `prepare` for each source, by its name. The user's functions are only named."""
        return self._sections.sources

    def loaded_source(self, name: str) -> dict[str, Any]:
        """`sources[name]` as `prepare` takes it, with the model and the user's maker and steps loaded."""
        chat = self.chat
        with self._in(f"sources.{name}"):
            return {"data": None, "chat": chat, **loaded(self.sources[name])}

    @property
    def splitting(self) -> Mapping[str, Any]:
        """All the arguments of `split`, or none if the file holds nothing out."""
        defaults = {name: getattr(SplitCall, name) for name in keys_of("split")}
        return {} if self._sections.split is None else {**defaults, **self._sections.split}

    @property
    def out(self) -> str | None:
        """The folder or URL under which each source has its own."""
        return self._sections.out

    @property
    def batching(self) -> Mapping[str, Any]:
        """The arguments of `batches` that the file gives."""
        return self._sections.batches

    @property
    def chat(self) -> "ChatFormat":
        """The model's format, which is loaded when it is first asked for."""
        with self._in("chat"):
            return self._model.chat()

    def build(self) -> "Splits":
        """The train, validation and test parts. With `out`, a source that has not changed is opened, not prepared.

        Each source is prepared and decontaminated. Then duplicates are dropped, each source is split, and the
        training parts are mixed. The held-out parts hold each of their examples once, whatever the weights.
        """
        return built(self).parts

    def batches(self, corpus: "Corpus | None" = None, *, rank: int = 0, world_size: int = 1) -> "Batches":
        """This rank's training batches. Give `build().train` as `corpus` if you have it, and it is not built again."""
        if missing := [key for key in ("seq_len", "global_batch_size") if key not in self.batching]:
            raise DataError(f"{self._file}: Batches need {' and '.join(missing)} under `batches`.", reason="bad recipe")
        corpus = self.build().train if corpus is None else corpus
        with self._in("batches"):
            return turnpack.batches(corpus, rank=rank, world_size=world_size, **self.batching)

    def __repr__(self) -> str:
        return f"Recipe({self._file!r})"

    @functools.cached_property
    def _model(self) -> "Model":
        from turnpack.recipe.stamps import Model

        return Model(self._sections.chat)

    @functools.cached_property
    def _folders(self) -> Mapping[str, "CorpusFolder"]:
        return {name: folder for name, source in self.sources.items() if (folder := _folder_of(source))}

    def _corpora(self) -> tuple[dict[str, "Corpus"], list[str]]:
        """Each source's corpus, and the names of those that were stored already."""
        found = dict(self._frozen())
        signatures = dict(self._signatures([name for name in self._folders if name not in found]))
        found |= self._stamped(signatures)
        reused, missing = set(found), [name for name in self.sources if name not in found]
        with self._in("decontaminate"):
            searches = [turnpack.Decontaminate(**loaded(one)) for one in self._sections.decontaminate if missing]
        for name in missing:
            folder = self._folders.get(name)
            earlier = folder and folder.state()
            found[name] = self._prepared(name, searches)
            if folder and earlier and earlier == folder.state():
                reused.add(name)
            if folder and name in signatures and (model := self._model.signature(ask_hub=False)):
                folder.stamp(found[name], model, signatures[name])
        return {name: found[name] for name in self.sources}, [name for name in self.sources if name in reused]

    def _frozen(self) -> Iterator[tuple[str, "Corpus"]]:
        """Unless a stamp shows that the model made a source, it is loaded to see that it has the same vocabulary."""
        stored = {name: folder for name, folder in self._folders.items() if self._sections.frozen and folder.manifest()}
        model = self._model.signature(ask_hub=False) if stored else None
        for name, folder in stored.items():
            if (corpus := folder.if_stamped(model)) is None:
                chat = self.chat
                with self._in(f"sources.{name}"):
                    corpus = turnpack.Corpus.open(folder.location, chat=chat, storage_options=folder.options)
            yield name, corpus

    def _signatures(self, names: Sequence[str]) -> Iterator[tuple[str, str]]:
        """They are taken before anything is read, so that an edit during the build is not taken for built."""
        from turnpack.recipe.stamps import evaluations_signature, source_signature

        with self._in("decontaminate"):
            evaluations = evaluations_signature(self._sections.decontaminate) if names else None
        for name in names:
            with self._in(f"sources.{name}"):
                signature = source_signature(self.sources[name], evaluations)
            if signature:
                yield name, signature

    def _stamped(self, signatures: Mapping[str, str]) -> Iterator[tuple[str, "Corpus"]]:
        from turnpack.corpus.corpus import finished_corpus, selection_of

        model = self._model.signature(ask_hub=True) if signatures else None
        for name, signature in signatures.items():
            if (corpus := self._folders[name].if_stamped(model, signature)) is not None:
                yield name, finished_corpus(selection_of(corpus))  # which logs what was lost, as `prepare` would

    def _parts(self, corpora: Mapping[str, "Corpus"]) -> Sequence["Corpus"]:
        from turnpack.recipe.parts import mixed, split_sources

        sections = self._sections
        if sections.deduplicate:
            corpora = turnpack.deduplicate(corpora)
        with self._in("split"):
            parts = split_sources(corpora, sections.split)
        if len(parts) == 1 and sections.mix is None:
            return parts[0]
        train, validation, test = (dict(zip(corpora, side, strict=True)) for side in zip(*parts, strict=True))
        with self._in("mix"):
            return mixed(train, sections.mix or {}), mixed(validation, {}), mixed(test, {})

    def _stored(self, part: "Corpus", name: str) -> "Corpus":
        """A plan lies beside a corpus, so `store_plan` gives the part a folder. A source's never starts with a dot."""
        from turnpack.recipe.parts import CorpusFolder

        if self.out is None:
            return part
        options = next(iter(self.sources.values())).get("storage_options") if is_url(self.out) else None
        folder = CorpusFolder(f"{self.out.rstrip('/')}/.{name}", options)
        if not len(part):
            folder.remove()
        elif self.batching.get("store_plan"):
            return folder.copy_of(part, self._model.chat, frozen=self._sections.frozen)
        return part

    def _prepared(self, name: str, searches: Sequence["Decontaminate"]) -> "Corpus":
        arguments = self.loaded_source(name)
        steps = [*arguments.pop("steps", ()), *searches]
        with self._in(f"sources.{name}"):
            return turnpack.prepare(**arguments, steps=steps)

    @contextlib.contextmanager
    def _in(self, section: str) -> Iterator[None]:
        """Tells an error which part of the file it is about, and has it name arguments as the file would."""
        try:
            yield
        except Exception as error:
            error.args = tuple(respelled(one, as_key) if isinstance(one, Explanation) else one for one in error.args)
            error.add_note(f"This came from `{section}` in {self._file}.")
            raise


class Built(NamedTuple):
    """`reused` names the sources that were opened as they were stored."""

    parts: "Splits"
    reused: Sequence[str]


def built(recipe: Recipe) -> Built:
    """`Recipe.build`, for the library's own use."""
    from turnpack.corpus.split import Splits

    corpora, reused = recipe._corpora()
    return Built(Splits(*map(recipe._stored, recipe._parts(corpora), Splits._fields)), reused)


def decoder_of(recipe: Recipe) -> "Model":
    """What turns ids into text, for the library's own use. It loads the model only if it must."""
    return recipe._model


def as_built(path: str, trust_remote_code: bool, scratch: str) -> tuple[Recipe, list[str]]:
    """The recipe for those who only look, and remarks on what they will see. Building it writes only in `scratch`.

    A source that is stored is opened as it is, whatever has become of its files.
    """
    sections = read_sections(read_document(path), trust_remote_code, may_be_gone=True)
    found = {name: folder.manifest() for name, own in sections.sources.items() if (folder := _folder_of(own))}
    stored = {name: manifest for name, manifest in found.items() if manifest}
    sources = dict(sections.sources)
    for name in found.keys() - stored.keys():
        sources[name] = {**sources[name], "out": source_folder(scratch, name), "storage_options": None}
    split, batches = sections.split, {key: value for key, value in sections.batches.items() if key != "store_plan"}
    remarks = []
    if stored:
        remarks.append(f"Shown as last built: {', '.join(stored)}. `turnpack build` takes in later changes.")
    if unstored := [name for name in sources if name not in stored]:
        remarks.append(f"Not stored, and so shown as the files are today: {', '.join(unstored)}.")
    if not sections.frozen and any(manifest.rules is None for manifest in stored.values()):
        split, batches = None if split is None else {"by": "row", **split}, {"packing": "offline", **batches}
        remarks.append("An earlier release built this, so its defaults apply: `packing: offline` and `by: row`.")
    looking = dataclasses.replace(sections, out=None, frozen=True, sources=sources, split=split, batches=batches)
    return Recipe(path, looking), remarks


def _folder_of(source: Arguments) -> "CorpusFolder | None":
    from turnpack.recipe.parts import CorpusFolder

    return CorpusFolder(source["out"], source.get("storage_options")) if "out" in source else None
