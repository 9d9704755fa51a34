"""What `with_packing` overrides in every trainer: its arguments, its data and its loaders."""

import contextlib
import inspect
import itertools
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar

import datasets
import numpy as np
import transformers
from accelerate.utils import gather_object

import turnpack
from turnpack import Batch, Example, Origin
from turnpack.layout import IGNORED, owner_ids
from turnpack.options import BatchOptions, ignored_names, require_choice, require_count
from turnpack_adapters._tensors import tensors
from turnpack_adapters.hf._for_model import base_model, exact_inputs
from turnpack_adapters.hf._with_packing.checkpoints import (
    PackedData,
    has_template,
    published_tokenizer,
    saved_iterator_state,
    with_template,
)
from turnpack_adapters.hf._with_packing.steps import (
    Convert,
    DrawnSteps,
    GivenSteps,
    MicroBatch,
    PackedDataLoader,
    Steps,
)

Value = TypeVar("Value")


class PackingMixin(transformers.Trainer):
    """The first base of the class that `with_packing` builds. The user's trainer is the second.

    A subclass supplies the loss, with `_require_trainable`, `_converter` and `compute_loss`.
    """

    loss_is_scaled_for_ga = True
    processing_class: Any
    _options_at_init: ClassVar[Mapping[str, Any]] = {}
    """Options of the base class's own batching, and values of them that pass its checks."""

    def __init__(
        self,
        *args: Any,
        seq_len: int | None = None,
        packing: Literal["balanced", "offline"] | None = None,
        dense_cost: float | None = None,
        share_prefixes: bool | None = None,
        ignore: Collection[str] = (),
        **kwargs: Any,
    ) -> None:
        named = dict(zip(_positional_names(type(self)), args, strict=False), **kwargs)
        for name in "data_collator", "formatting_func":
            if named.get(name) is not None:
                raise ValueError(f"with_packing makes the batches itself, so {name} would be ignored. Leave it out.")
        self.ignore = ignored_names(ignore)
        train, held_out = (self._checked(named.get(name), name) for name in ("train_dataset", "eval_dataset"))
        layout = {"seq_len": seq_len, "dense_cost": dense_cost, "share_prefixes": share_prefixes}
        if isinstance(train, turnpack.Batches):
            _require_agreement(train, layout | {"packing": packing}, named.get("args"))
            layout = {name: getattr(train.options, name) for name in layout}
        elif packing is not None:
            require_choice("packing", packing, ("balanced", "offline"))
        self.packing, self.layout = packing, _checked_layout(**layout)

        stand_in = datasets.Dataset.from_dict({"input_ids": [[0, 0]], "labels": [[IGNORED, 0]]})  # TRL insists on one
        named["train_dataset"], named["eval_dataset"] = stand_in, None if held_out is None else stand_in
        with overridden(named.get("args"), **self._options_at_init):
            super().__init__(**named)
        self.train_dataset, self.eval_dataset, self._train_batch_size = train, held_out, self.args.train_batch_size
        self.model_accepts_loss_kwargs = True  # older Trainers' way to say `loss_is_scaled_for_ga`
        self._resumed: dict[str, Any] | None = None
        self._loader: PackedDataLoader | None = None
        self._is_model_tested = False

        self._require_support()
        self._model_tokenizer = self.processing_class
        if self._model_tokenizer is None:
            self._model_tokenizer = published_tokenizer(base_model(self.model))
        for data in self._data_sets:
            self._require_vocabulary(data)
        self._keep_trained_template()
        self.add_callback(PackedData)

    def origins(self, step: int) -> list[list[Origin]]:
        """For each row of a step over all ranks, where its examples came from.

        Steps are counted from 0, as in `Batches.origins`. The Trainer logs step `k` when it is done, as `k + 1`.
        """
        require_count("step", step, 0)
        steps: Any = (self.get_train_dataloader() if self._loader is None else self._loader).dataset
        return steps.origins(step)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A run that is resumed keeps the packing of its checkpoint, unless `packing` was given."""
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = transformers.trainer_utils.get_last_checkpoint(self.args.output_dir)
        self._resumed = saved_iterator_state(checkpoint) if checkpoint else None
        schedule = {}
        if isinstance(self.train_dataset, turnpack.Batches):
            schedule["max_steps"] = _length_of_run(self.train_dataset, self.args)
            schedule["gradient_accumulation_steps"] = self._train_steps().accumulation
        with overridden(self.args, **schedule):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        steps, convert = self._train_steps(), self._converter(self.train_dataset, training=True)
        self._loader = PackedDataLoader(steps, convert, lambda: self.state.global_step, self.args)
        self._is_model_tested = False
        return self._loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        named = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self.get_test_dataloader(self.eval_dataset if named is None else named)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if test_dataset is None:
            raise ValueError("There is nothing to evaluate on. Give the trainer a corpus as eval_dataset.")
        self._require_vocabulary(self._checked(test_dataset, "The data set"))
        steps = self._one_pass(test_dataset, self.args.per_device_eval_batch_size)
        return PackedDataLoader(steps, self._converter(test_dataset, training=False), lambda: 0, self.args)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)
        if not self.is_in_train and self.accelerator.distributed_type.value.startswith("MULTI_"):
            # Under this mark, which has no public name, a later `train` would leave out DistributedDataParallel,
            # and each rank would train a model of its own.
            self.model.__dict__.pop("_is_accelerate_prepared", None)
        return output

    def _prepare_dataset(self, dataset: Any, *_args: Any, **_kwargs: Any) -> Any:
        """TRL's trainers tokenize here."""
        return dataset

    def _require_trainable(self, examples: Any) -> None:
        """Refuses examples that have something which the loss would pass over, or lack something that it needs."""
        raise NotImplementedError

    def _converter(self, data: Any, training: bool) -> Convert:
        """The function from a micro-batch of this data set to what `compute_loss` takes."""
        raise NotImplementedError

    def _next_step(self, micro_batches: Iterator[Any], count: int) -> list[Any]:
        """This rank's inputs for a step. The model is tested first, as only now are its dtype and sharding final."""
        assert self._loader is not None
        if not self._is_model_tested:
            limits = exact_inputs(self.model_wrapped).limits
            for examples in filter(is_listed, map(examples_of, self._data_sets)):
                lengths = examples.lengths if isinstance(examples, turnpack.Corpus) else list(map(len, examples))
                limits.require_fit(np.asarray(lengths))
            self._is_model_tested = True
        # To skip what a resumed run has done, the Trainer makes a plain DataLoader of ours, which does not convert.
        step = itertools.islice(micro_batches, count)
        return [self._loader.convert(each) if isinstance(each, MicroBatch) else each for each in step]

    @property
    def _shard(self) -> tuple[int, int]:
        """This process's data-parallel rank, and the number of those."""
        size = self.get_tp_size()
        return self.accelerator.process_index // size, self.accelerator.num_processes // size

    def _of_all_ranks(self, value: Value) -> list[Value]:
        return gather_object([value])[:: self.get_tp_size()]

    def _train_steps(self) -> Steps:
        data, args = self.train_dataset, self.args
        resumed = None if args.ignore_data_skip else self._resumed
        if data is None:
            raise ValueError("There is nothing to train on. Give the trainer a corpus as train_dataset.")
        if isinstance(data, turnpack.Batches):
            run = (data.in_saved_order(resumed) if resumed else data).for_rank(*self._shard)
            accumulation = _accumulation(run, args.per_device_train_batch_size, args.gradient_accumulation_steps)
            return GivenSteps(run, accumulation, min(run.steps_per_epoch or 1, len(run)))
        return DrawnSteps(
            data,
            self.layout | {"packing": self.packing or (self._resumed["packing"] if self._resumed else "balanced")},
            self._train_batch_size,
            *self._shard,
            accumulation=args.gradient_accumulation_steps,
            seed=args.seed if args.data_seed is None else args.data_seed,
            shuffle=self._shuffles,
            drop_last=args.dataloader_drop_last,
            resumed=resumed,
        )

    @property
    def _shuffles(self) -> bool:
        return getattr(self.args, "train_sampling_strategy", None) != "sequential"

    def _one_pass(self, data: Any, rows: int) -> Steps:
        if not isinstance(data, turnpack.Batches):
            return DrawnSteps(data, self.layout | {"packing": "offline"}, rows, *self._shard)
        if len(data) == sys.maxsize:
            raise ValueError("These batches are endless, so they cannot be evaluated. Make them with epochs=1.")
        run = data.for_rank(*self._shard)
        return GivenSteps(run, _accumulation(run, rows, 1), len(run))

    @property
    def _held_out_sets(self) -> list[Any]:
        held_out = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        return [data for data in held_out if data]

    @property
    def _data_sets(self) -> list[Any]:
        return [self.train_dataset] * bool(self.train_dataset) + self._held_out_sets

    def _checked(self, data: Any, name: str) -> Any:
        if isinstance(data, dict) and name == "eval_dataset":
            return {key: self._checked(part, f"{name}[{key!r}]") for key, part in data.items()}
        if data is None:
            return data
        if not (isinstance(data, turnpack.Batches) or is_listed(data)):
            raise TypeError(
                f"{name} must be a Corpus, a list of Examples or a Batches, but is a {type(data).__name__}. Make one "
                "with turnpack.prepare(data, chat), with recipe.batches(), or with turnpack.batches for a lazy chain."
            )
        self._require_trainable(examples_of(data))
        return data

    def _require_vocabulary(self, data: Any) -> None:
        if isinstance(corpus := examples_of(data), turnpack.Corpus) and self._model_tokenizer is not None:
            of_model = "The model's own tokenizer, which stands in for processing_class,"
            name = of_model if self.processing_class is None else "processing_class"
            with contextlib.suppress(TypeError):  # one that ChatFormat cannot read, such as mistral-common's
                corpus.check_vocabulary(self._model_tokenizer, name)

    def _keep_trained_template(self) -> None:
        """Checkpoints hold `processing_class`, and whoever serves them renders with its template."""
        corpus = examples_of(self.train_dataset)
        template = corpus.chat_template if isinstance(corpus, turnpack.Corpus) else None
        if template is None or self._model_tokenizer is None or has_template(self._model_tokenizer, template):
            return
        if getattr(self.args, "chat_template_path", None):
            raise ValueError(
                "chat_template_path names another template than the corpus was prepared with. Leave it out, or "
                "prepare the data with ChatFormat(template=) set to that one."
            )
        self.processing_class = self.callback_handler.processing_class = with_template(self._model_tokenizer, template)

    def _require_support(self) -> None:
        parallel = getattr(self.accelerator, "parallelism_config", None)
        if getattr(parallel, "cp_enabled", False) or getattr(parallel, "sp_enabled", False):
            raise ValueError(
                "Context and sequence parallelism drop the borders of packs. Set cp_size and sp_size to 1."
            )
        if self.args.n_gpu > 1:
            raise ValueError(
                f"This process sees {self.args.n_gpu} GPUs, and DataParallel would cut the borders of packs apart. "
                "Launch with torchrun or accelerate, or set CUDA_VISIBLE_DEVICES to one GPU."
            )
        if self.args.batch_eval_metrics:
            raise ValueError("with_packing computes metrics over the whole set. Set batch_eval_metrics=False.")


def examples_of(data: Any) -> Any:
    """The corpus, list or lazy chain behind a data set."""
    return data.examples if isinstance(data, turnpack.Batches) else data


def countable(batch: Batch) -> dict[str, Any]:
    """The inputs by which the Trainer counts tokens and operations."""
    return tensors({"input_ids": batch["tokens"], "attention_mask": owner_ids(batch) > 0}, None)


def is_listed(examples: Any) -> bool:
    """Whether these are Examples that are known ahead, each under its own index."""
    if isinstance(examples, turnpack.Corpus):
        return True
    return isinstance(examples, Sequence) and all(isinstance(example, Example) for example in examples)


@contextlib.contextmanager
def overridden(holder: Any, **values: Any) -> Iterator[None]:
    """Sets those of these attributes that the holder has, and puts the earlier values back afterwards."""
    earlier = {name: getattr(holder, name) for name in values if hasattr(holder, name)}
    try:
        for name in earlier:
            setattr(holder, name, values[name])
        yield
    finally:
        for name, value in earlier.items():
            setattr(holder, name, value)


def _checked_layout(seq_len: Any, dense_cost: Any, share_prefixes: Any) -> dict[str, Any]:
    if seq_len is None:
        raise TypeError("with_packing needs seq_len, the width of a row, unless train_dataset is a Batches.")
    dense_cost = BatchOptions.dense_cost if dense_cost is None else dense_cost
    layout = {"seq_len": seq_len, "dense_cost": dense_cost, "share_prefixes": share_prefixes or False}
    BatchOptions(global_batch_size=1, **layout)  # which checks them
    return layout


def _require_agreement(run: "turnpack.Batches", layout: Mapping[str, Any], arguments: Any) -> None:
    """Refuses what was asked of the trainer, and these batches have decided otherwise."""
    asked = [(name, name, value) for name, value in layout.items()]
    asked += [("data_seed", "seed", getattr(arguments, "data_seed", None))]
    asked += [("dataloader_drop_last", "drop_remainder", getattr(arguments, "dataloader_drop_last", None) or None)]
    for name, option, value in asked:
        if value is not None and value != getattr(run.options, option):
            raise ValueError(
                f"{name}={value!r} would be ignored, as train_dataset was made with {option}="
                f"{getattr(run.options, option)!r}. Leave it out, or make the batches with {option}={value!r}."
            )


def _length_of_run(run: "turnpack.Batches", arguments: Any) -> int:
    """The steps to take: all of them, or the first `max_steps`."""
    if arguments.max_steps > len(run):
        raise ValueError(
            f"max_steps is {arguments.max_steps:,}, but train_dataset has {len(run):,} steps. Leave it out, or make "
            f"the batches with steps={arguments.max_steps}."
        )
    if arguments.max_steps > 0:
        return arguments.max_steps
    if len(run) == sys.maxsize:
        raise ValueError("train_dataset is endless. Set max_steps, or make the batches with epochs or steps.")
    # A default cannot be told from the same value given, and 1 is one pass over the batches.
    if arguments.num_train_epochs not in (transformers.TrainingArguments.num_train_epochs, 1, run.options.epochs):
        raise ValueError(
            f"num_train_epochs={arguments.num_train_epochs:g} would be ignored, as the steps are those of "
            "train_dataset. Leave it out, and make the batches with epochs or steps."
        )
    return len(run)


def _accumulation(run: "turnpack.Batches", most_rows: int, fewest: int) -> int:
    """The number of micro-batches that a rank's part of each step is cut into."""
    rows = len(run.indices(0))
    if fewest > rows:
        raise ValueError(
            f"gradient_accumulation_steps is {fewest}, but a step of train_dataset has {rows} rows on each rank, and "
            "is one step of the optimizer. Leave it out, and raise the global_batch_size of the batches instead."
        )
    return max(fewest, -(-rows // most_rows))


def _positional_names(trainer: type) -> Iterator[str]:
    """Yields the names of the base class's positional arguments, following `*args` up to the classes above it."""
    for base in trainer.__mro__[trainer.__mro__.index(PackingMixin) + 1 :]:
        if "__init__" in vars(base):
            spec = inspect.getfullargspec(inspect.unwrap(vars(base)["__init__"]))
            yield from spec.args[1:]
            if spec.varargs is None:
                return
