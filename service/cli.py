"""The command line. Each command imports what it needs, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from .errors import UserError

app = typer.Typer(
    help="Run JAX functions with one compile per bucket of sizes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="One text a line, in UTF-8. Default: Python's own help."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.npy", help="Save the embeddings, a row a text.")
    ] = None,
) -> None:
    """Embed real text with all-MiniLM-L6-v2, and compare with plain jax.jit."""
    from . import demo, texts

    demo.run(texts.read_lines(text) if text else texts.python_manual(), out)


@app.command()
def generate(
    prompt: str,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in the reply.")] = 200,
) -> None:
    """Reply to a prompt with SmolLM2-135M-Instruct, whose cache grows by concatenation."""
    from .models.smollm import Generator

    for piece in Generator().reply(prompt, max_tokens):
        print(piece, end="", flush=True)
    print()


def run() -> None:
    try:
        app(prog_name="shapebuckets")
    except UserError as error:
        sys.exit(f"shapebuckets: {error}")
