"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import io
import json
import os
import sys
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Any

import click

from turnpack.cli.messages import for_terminal, logging_to_terminal
from turnpack.cli.options import (
    COUNT,
    data_options,
    max_len_option,
    model_options,
    refuse_preparing,
    seq_len_option,
    take_data,
    take_format,
    workers_option,
)
from turnpack.cli.show import LEGEND, harmless, marked

_BRIEF = 56


class _Command(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with logging_to_terminal():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, ImportError, BrokenExecutor) as error:  # DataError is a ValueError
            raise click.ClickException(for_terminal(str(error))) from None


class _Commands(click.Group):
    command_class = _Command


@click.group(cls=_Commands)
@click.version_option(package_name="turnpack")
def main() -> None:
    """Chat data to training batches. DATA is a file, folder, glob or Hub name."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that torch is not installed
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command()
@data_options
@max_len_option
@click.option("--count", "-n", type=COUNT, default=3, show_default=True, help="Examples to show.")
@click.option("--start", type=click.IntRange(min=0), default=0, help="The first row to show, from 0.")
def inspect(count: int, start: int, **options: Any) -> None:
    """Show examples, with the trained tokens marked."""
    from turnpack.cli.sample import sample

    data, chat = take_data(options), take_format(options)
    corpus = sample(data, chat, start, count, options)
    click.echo(LEGEND)
    for example in corpus[:count]:
        title = f"{example.origin}: {len(example)} tokens, {(example.weights != 0).sum()} trained"
        click.secho(f"\n{harmless(title)}", fg="cyan")
        click.echo(marked(example, chat.tokenizer))
    if corpus.report.cut or corpus.report.dropped or corpus.report.notes:
        click.echo(f"\n{for_terminal(str(corpus.report))}")


@main.command()
@model_options
def check(**options: Any) -> None:
    """Show what a template trains, and warn of its traps."""
    from turnpack.cli.review import own_stops, review

    model, chat = options["model"], take_format(options)
    examples, warnings = review(chat, own_stops(chat, model))
    click.echo(LEGEND)
    for name, example in examples.items():
        click.secho(f"\n{name} chat", fg="cyan")
        click.echo("cannot be rendered" if example is None else marked(example, chat.tokenizer, brief=_BRIEF))
    click.echo()
    for warning in warnings:
        click.echo(click.style("warning: ", fg="yellow") + for_terminal(warning))
    if not warnings:
        click.echo("No warnings.")


@main.command()
@data_options
@seq_len_option
@click.option("--global-batch-size", type=COUNT, default=32, show_default=True, help="Samples in a step.")
@click.option("--micro-batch-size", type=COUNT, help="Examples in a row under in_batch.  [default: all]")
@workers_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def stats(seq_len: int, global_batch_size: int, micro_batch_size: int | None, as_json: bool, **options: Any) -> None:
    """Account for every row, and compare lengths and packings."""
    from turnpack.cli.stats import gather, lines

    if global_batch_size % (micro_batch_size or 1):
        raise click.UsageError("--micro-batch-size must divide --global-batch-size.")
    data, chat = take_data(options), take_format(options)
    report, figures = gather(data, chat, seq_len, global_batch_size, micro_batch_size or global_batch_size, options)
    click.echo(json.dumps(figures, indent=2) if as_json else "\n".join([for_terminal(report), *lines(figures)]))


@main.command()
@data_options
@max_len_option
@click.option("--out", required=True, help="The folder to write.")
@click.option("--version", help="Your name for what your own --maker does, so that the folder can be reused.")
@workers_option
@click.option("--ray", "address", metavar="ADDRESS", help="Run on this Ray cluster. Every node must see --out.")
def prepare(address: str | None, **options: Any) -> None:
    """Write a corpus to a folder, for Corpus.open."""
    import turnpack

    if address:
        try:
            from turnpack_adapters.ray import RayWorkers
        except ImportError:
            raise ImportError("--ray needs Ray. Install turnpack with its `ray` extra.") from None
        options["workers"] = RayWorkers(address)
    data, chat = take_data(options), take_format(options)
    corpus = turnpack.prepare(data, chat, **options)
    click.echo(for_terminal(f"{corpus.report}\nfingerprint {corpus.fingerprint}, in {options['out']}"))


@main.command()
@data_options
@seq_len_option
@click.option("--out", required=True, type=Path, help="The .parquet file to write. Its metadata goes beside it.")
@click.option("--pad-seq-to-mult", type=COUNT, default=1, show_default=True, help="Align each sequence to this.")
@workers_option
def export(seq_len: int, out: Path, pad_seq_to_mult: int, **options: Any) -> None:
    """Write Megatron-Bridge's packed Parquet. DATA may be a prepared folder."""
    import turnpack
    from turnpack.chat.format import internals_of
    from turnpack.corpus import export
    from turnpack.corpus.corpus import selection_of
    from turnpack.corpus.storage import manifest

    data, chat = take_data(options), take_format(options)
    if isinstance(data, str) and Path(data, manifest.NAME).expanduser().is_file():
        refuse_preparing(data, allowed=("model", "trust_remote_code", "seq_len", "out", "pad_seq_to_mult"))
        corpus = turnpack.Corpus.open(data)
        if selection_of(corpus).vocabulary != internals_of(chat).encoder.vocabulary_digest:
            raise ValueError(f"{data} was prepared with another vocabulary. Give the --model that it was made with.")
    else:
        corpus = turnpack.prepare(data, chat, max_len=seq_len, **options)
    eos_id = chat.tokenizer.eos_token_id
    metadata = export.export(corpus, out, seq_len=seq_len, pad_seq_to_mult=pad_seq_to_mult, eos_id=eos_id)
    click.echo(for_terminal(f"{corpus.report}\nwrote {out} and {export.metadata_path(out)}: {json.dumps(metadata)}"))
