"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import io
import json
import math
import os
import sys
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Any

import click

import turnpack
from turnpack.cli.inputs import Prepared, Rows, open_recipe, take_input, take_model, take_rows, tokenizer_of
from turnpack.cli.options import (
    COUNT,
    LENGTH,
    data_options,
    flag,
    json_option,
    max_len_option,
    model_options,
    output_file,
    output_folder,
    output_page,
    trust_option,
    workers_option,
)
from turnpack.cli.terminal import (
    LEGEND,
    described,
    echo_json,
    for_terminal,
    harmless,
    logging_to_terminal,
    marked,
    report_as_set_here,
    title,
)
from turnpack.errors import joined, message_of
from turnpack.options import BatchOptions, PrepareOptions
from turnpack.stores.urls import without_secrets
from turnpack.values import Example

_BRIEF = 56
_SHOWN = 3
_BATCHING = ("seq_len", "global_batch_size", "micro_batch_size", "packing", "dense_cost")
_NOT_KEPT = "Nothing was written. Give the recipe an `out` folder to keep what is prepared."


class _Command(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with logging_to_terminal():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except BrokenExecutor as error:  # whose note is for those who write scripts
            raise click.ClickException(for_terminal(str(error))) from None
        except (ValueError, OSError, ImportError) as error:  # DataError is a ValueError
            text = joined("\n", [message_of(error), *getattr(error, "__notes__", ())])
            raise click.ClickException(for_terminal(text)) from None


class _Commands(click.Group):
    command_class = _Command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:  # which repeats what was typed
            if (text := without_secrets(error.format_message())) == error.format_message():
                raise
            raise click.UsageError(text, error.ctx) from None


@click.group(cls=_Commands)
@click.version_option(package_name="turnpack")
def main() -> None:
    """Chat data to training batches.

    DATA is a file, folder, glob or Hub name. For inspect and stats it may also be a recipe or a prepared folder.
    """
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that torch is not installed
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command()
@data_options
@max_len_option
@click.option("--count", "-n", type=COUNT, help=f"Examples to show.  [default: {_SHOWN} a source, or the whole step]")
@click.option("--start", type=click.IntRange(min=0), default=0, help="The first row or example to show, from 0.")
@click.option("--step", type=click.IntRange(min=0), help="Show this step of a recipe's run, counted from 0.")
@click.option("--full", is_flag=True, help="Do not fold long untrained stretches.")
@click.option("--brief", is_flag=True, help="Show a line for each example, and no text.")
@json_option
def inspect(
    count: int | None, start: int, step: int | None, full: bool, brief: bool, as_json: bool, **options: Any
) -> None:
    """Show examples, with the trained tokens marked."""
    given = take_input(options, ("count", "start", "step", "full", "brief", "as_json"))
    if step is not None and isinstance(given, Rows | Prepared):
        raise click.UsageError("--step needs a recipe, as a step depends on the split, the blend and the seed.")
    tokenizer = None if brief else tokenizer_of(given)
    from turnpack.cli import examples

    if isinstance(given, Rows):
        corpus, start = examples.prepare_some(given, start, count or _SHOWN), 0
    else:
        corpus = given.corpus if isinstance(given, Prepared) else given.build().train
    report = report_as_set_here(corpus.report)
    placed: list[tuple[Example, int | None]]
    if step is None or isinstance(given, Rows | Prepared):
        placed = [(example, None) for example in examples.of_each_source(corpus, start, count or _SHOWN)]
        figures = {"report": report.as_dict()}
    else:
        rows = examples.rows_of_step(given, corpus, step)
        placed = [(example, number) for number, row in enumerate(rows) for example in row]
        placed, figures = placed[start:][:count], examples.step_figures(step, rows)

    if as_json:
        each = [described(one, tokenizer) | ({} if row is None else {"batch_row": row}) for one, row in placed]
        echo_json(figures | {"examples": each})
        return
    lines = [] if step is None else list(examples.step_lines(figures))
    if brief:
        click.echo(harmless("\n".join([*lines, *examples.table_lines(placed)])))
    else:
        click.echo("\n".join([*map(harmless, lines), LEGEND]))
        for example, row in placed:
            click.secho(f"\n{'' if row is None else f'batch row {row}: '}{title(example)}", fg="cyan")
            click.echo(marked(example, tokenizer, fold=not full))
    if step is None and (report.cut or report.dropped or report.notes):
        click.echo(f"\n{for_terminal(str(report))}")


@main.command()
@click.argument("path", metavar="RECIPE")
@trust_option
@json_option
def build(path: str, trust_remote_code: bool, as_json: bool) -> None:
    """Prepare, clean, split and blend the data of a recipe."""
    recipe = open_recipe(path, trust_remote_code)
    from turnpack.cli.examples import run_of
    from turnpack.recipe.recipe import built

    parts, reused = built(recipe)
    report = report_as_set_here(parts.train.report)
    sizes = {name: _summary(part) for name, part in parts._asdict().items() if len(part)}
    sources = {"reused": list(reused), "prepared": [name for name in recipe.sources if name not in reused]}
    steps = run_of(recipe, parts.train).steps_per_epoch if recipe.batching else None
    if as_json:
        out = recipe.out and without_secrets(recipe.out)
        echo_json({**sources, "out": out, "parts": sizes, "steps_per_epoch": steps, "report": report.as_dict()})
        return
    lines = [str(report), ""]
    lines += [f"{name}: {own['examples']:,} examples, fingerprint {own['fingerprint']}" for name, own in sizes.items()]
    lines += [] if steps is None else [f"steps per epoch: {steps:,}"]
    lines += [f"{state}: {', '.join(names)}" for state, names in sources.items() if names]
    is_kept = any("out" in source for source in recipe.sources.values())
    lines.append(f"stored in {recipe.out or 'the folders of the sources'}" if is_kept else _NOT_KEPT)
    click.echo(for_terminal("\n".join(lines)))


def _summary(corpus: "turnpack.Corpus") -> dict[str, Any]:
    return {"examples": len(corpus), "fingerprint": corpus.fingerprint}


@main.command()
@model_options
@json_option
def check(as_json: bool, **options: Any) -> None:
    """Show what a template trains, and warn of its traps."""
    model = take_model(options)
    from turnpack.cli.review import own_stops, review, round_trip

    chat = model.chat
    examples, warnings = review(chat, own_stops(chat, model.name))
    rollouts, verdict = round_trip(chat)
    if as_json:
        chats = {name: None if one is None else described(one, chat.tokenizer) for name, one in examples.items()}
        echo_json({"chats": chats, "rollouts": rollouts, "warnings": list(map(for_terminal, warnings))})
        return
    click.echo(LEGEND)
    for name, example in examples.items():
        click.secho(f"\n{name} chat", fg="cyan")
        click.echo("cannot be rendered" if example is None else marked(example, chat.tokenizer, brief=_BRIEF))
    click.echo(f"\nrollouts: {for_terminal(verdict)}")
    for warning in warnings:
        click.echo(click.style("warning: ", fg="yellow") + for_terminal(warning))
    if not warnings:
        click.echo("No warnings.")


@main.command()
@data_options
@click.option("--seq-len", type=LENGTH, help="Tokens in a row, and so max_len. Rows need it.")
@flag(BatchOptions, "global_batch_size", help="Samples in a step.  [default: the recipe's, or 32]")
@flag(BatchOptions, "micro_batch_size")
@flag(BatchOptions, "packing", default=None, help="Of the charted run.  [default: the recipe's, or balanced]")
@flag(BatchOptions, "world_size", default=None, help="Ranks, for the straggler ratio.  [default: up to 8]")
@flag(BatchOptions, "dense_cost", default=None)
@workers_option
@json_option
@click.option("--html", type=output_page, metavar="FILE", help="Also write a web page with charts.")
def stats(world_size: int | None, as_json: bool, html: Path | None, **options: Any) -> None:
    """Account for every row, and compare lengths and packings."""
    name = without_secrets(" ".join(options["data"])) or str(options["maker"])
    flags = {key: value for key in _BATCHING if (value := options.pop(key)) is not None}
    flags |= {"share_prefixes": True} if options["share_prefixes"] else {}  # an option of `prepare` too
    given = take_input(options, (*_BATCHING, "share_prefixes", "world_size", "as_json", "html"))
    settings = {"global_batch_size": 32, **({} if isinstance(given, Rows | Prepared) else given.batching), **flags}
    size = settings["global_batch_size"]
    if isinstance(given, Rows) and "seq_len" not in settings:
        raise click.UsageError("Missing option '--seq-len'.")
    for option, value in ("--micro-batch-size", flags.get("micro_batch_size")), ("--world-size", world_size):
        if size % (value or 1):
            raise click.UsageError(f"{option} must divide --global-batch-size, which is {size}.")
    has_text = not isinstance(given, Prepared) or given.model is not None
    tokenizer = tokenizer_of(given) if has_text else None
    from turnpack.cli.figures import gathered, lines

    with gathered(given, settings, world_size or math.gcd(size, 8)) as found:
        text = [
            for_terminal(str(report_as_set_here(found.corpus.report))),
            *lines(found.figures, uncut=isinstance(given, Rows)),
        ]
        click.echo(json.dumps(found.figures, indent=2) if as_json else "\n".join(text))
        if html:
            from turnpack.cli.page import page

            html.parent.mkdir(parents=True, exist_ok=True)
            html.write_text(page(name, found, tokenizer, uncut=isinstance(given, Rows)), "utf-8", "backslashreplace")
            click.echo(f"wrote {html}", err=True)


@main.command()
@data_options
@max_len_option
@click.option("--out", required=True, type=output_folder, metavar="FOLDER", help="The folder or URL to write.")
@flag(PrepareOptions, "version")
@workers_option
@click.option("--ray", "address", metavar="ADDRESS", help="Run on this Ray cluster. Every node must see --out.")
@json_option
def prepare(address: str | None, as_json: bool, **options: Any) -> None:
    """Write a corpus to a folder, for Corpus.open."""
    if address:
        try:
            from turnpack_adapters.ray import RayWorkers
        except ImportError:
            raise ImportError("--ray needs Ray. Install turnpack with its `ray` extra.") from None
        options["workers"] = RayWorkers(address)
    corpus = take_rows(options).prepare()
    report, out = report_as_set_here(corpus.report), without_secrets(options["out"])
    if as_json:
        echo_json({**_summary(corpus), "out": out, "report": report.as_dict()})
    else:
        click.echo(for_terminal(f"{report}\nfingerprint {corpus.fingerprint}, in {out}"))


@main.command()
@data_options
@click.option("--seq-len", type=LENGTH, required=True, help="Tokens in a row, and so max_len.")
@click.option("--out", required=True, type=output_file, metavar="FILE", help="The .parquet file to write.")
@click.option("--pad-seq-to-mult", type=COUNT, default=1, show_default=True, help="Align each sequence to this.")
@workers_option
@json_option
def export(seq_len: int, out: Path, pad_seq_to_mult: int, as_json: bool, **options: Any) -> None:
    """Write Megatron-Bridge's packed Parquet. DATA may be a prepared folder."""
    for path in filter(turnpack.Recipe.is_recipe_file, options["data"]):
        if open_recipe(path, options["trust_remote_code"]).batching.get("share_prefixes"):
            raise ValueError(
                "The recipe sets share_prefixes, but packed Parquet has no place for trees, and Megatron has no mask "
                "for them. Train with transformers, PyTorch or JAX, or take the option out."
            )
        raise click.UsageError("A recipe is not exported: give it to a Megatron provider, which keeps its blend.")
    given = take_input(options, ("seq_len", "out", "pad_seq_to_mult", "as_json"))
    assert isinstance(given, Rows | Prepared)
    from turnpack.corpus import export

    eos_id = given.chat.tokenizer.eos_token_id
    corpus = given.prepare(max_len=seq_len) if isinstance(given, Rows) else given.corpus
    metadata = export.export(corpus, out, seq_len=seq_len, pad_seq_to_mult=pad_seq_to_mult, eos_id=eos_id)
    report, beside = report_as_set_here(corpus.report), export.metadata_path(out)
    if as_json:
        echo_json({"out": str(out), "metadata_file": str(beside), "metadata": metadata, "report": report.as_dict()})
    else:
        click.echo(for_terminal(f"{report}\nwrote {out} and {beside}: {json.dumps(metadata)}"))
