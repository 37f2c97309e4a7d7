"""`tensorkiln generate`."""

from __future__ import annotations

import sys
from typing import Any

import click

import tensorkiln
from tensorkiln.cli import options


@click.command()
@options.engine_argument
@click.argument("prompt")
@click.option("--max-tokens", type=int, metavar="N", help="The default is as many as the context has room for.")
@click.option("--chat", is_flag=True, help="Put the prompt in the model's chat template, as a user's message.")
@click.option("--temperature", type=float, metavar="T", help="The default is 0, greedy; with --top-k or --top-p, 1.")
@click.option("--top-k", type=int, metavar="K", help="Draw only from this many of the likeliest tokens.")
@click.option("--top-p", type=float, metavar="P", help="Draw only from the likeliest, up to this total probability.")
@click.option("--seed", type=int, metavar="S", help="Make the draws repeatable.")
@options.device_option
@options.threads_option
def generate(*, engine_path: str, prompt: str, device: str | None, threads: int | None, **keywords: Any) -> None:
    """Stream a language model's continuation of a prompt.

    A PROMPT of - is read from standard input.
    """
    engine = tensorkiln.load(engine_path, device=device, threads=threads)
    text = sys.stdin.read() if prompt == "-" else prompt
    for piece in tensorkiln.generate(engine, text, stream=True, **keywords):
        click.echo(piece, nl=False)
    click.echo()
