"""The command line. Each command imports what it needs, so that `--help` is quick."""

import dataclasses
import importlib.metadata
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from .errors import UserError
from .worker.settings import MAX_CONTEXT, LogFormat, Settings

app = typer.Typer(
    help="Run JAX functions with one compile per bucket of sizes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

# Each flag is also a variable: --max-queue is SHAPEBUCKETS_MAX_QUEUE.
command = app.command(context_settings={"auto_envvar_prefix": "SHAPEBUCKETS"})

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")]


def _limit(text: str, least: float = 1, most: float | None = None) -> Any:
    return typer.Option(min=least, max=most, help=text, rich_help_panel="Limits")


def _seconds(text: str) -> Any:
    return _limit(text, 0.001, 10**9)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print("shapebuckets", importlib.metadata.version("shapebuckets"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


@command
def demo(
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="One text a line, in UTF-8. Default: Python's own help."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.npy", help="Save the embeddings, a row a text.")
    ] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Send the texts to a worker, and keep its dashboard up.")
    ] = False,
    port: Port = 8000,
) -> None:
    """Embed real text with all-MiniLM-L6-v2, and compare with plain jax.jit."""
    from . import demo, texts

    lines = texts.read_lines(text) if text else texts.python_manual()
    if serve:
        demo.serve(lines, out, port)
    else:
        demo.run(lines, out)


@command
def generate(
    prompt: str,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in the reply.")] = 200,
) -> None:
    """Reply to a prompt with SmolLM2-135M-Instruct, whose cache grows by concatenation."""
    from .models.smollm import Generator

    for piece in Generator().reply(prompt, max_tokens):
        print(piece, end="", flush=True)
    print()


@command
def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            envvar="SHAPEBUCKETS_MODELS",
            help="FILE.py:NAME or MODULE:NAME. Default: the MiniLM embedder.",
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="REPO_OR_FOLDER",
            help="An embedder, a cross-encoder or a chat model. May be repeated.",
        ),
    ] = None,
    generate: Annotated[bool, typer.Option("--generate", help="Serve SmolLM2 too.")] = False,
    buckets: Annotated[
        str | None, typer.Option(help='The embedder\'s ladder: "adaptive", or such as 24,64,128.')
    ] = None,
    host: str = "127.0.0.1",
    port: Port = 8000,
    cache_dir: Annotated[
        Path | None, typer.Option(help="Keep executables and observed sizes here.")
    ] = None,
    warm_and_exit: Annotated[
        bool, typer.Option("--warm-and-exit", help="Fill --cache-dir, and serve nothing.")
    ] = False,
    allow_fallback: Annotated[
        bool, typer.Option("--allow-fallback", help="Serve models that compile for each new size.")
    ] = False,
    fast_matmul: Annotated[
        bool,
        typer.Option(
            "--fast-matmul",
            help="Let checkpoints use the device's quicker, less precise matrix products: "
            "TF32 on a GPU and bfloat16 on a TPU.",
        ),
    ] = False,
    access_log: Annotated[bool, typer.Option("--access-log", help="Log each request.")] = False,
    log_format: Annotated[LogFormat, typer.Option(help="Of the log.")] = Settings.log_format,
    max_batch: Annotated[int, _limit("Requests in a batch; 1 is off.")] = Settings.max_batch,
    max_wait_ms: Annotated[float, _limit("Wait for a batch to fill.", 0)] = Settings.max_wait_ms,
    max_queue: Annotated[
        int, _limit("Requests arriving or waiting for one model.")
    ] = Settings.max_queue,
    max_queue_bytes: Annotated[
        int, _limit("Memory that those requests hold.")
    ] = Settings.max_queue_bytes,
    max_queue_seconds: Annotated[
        float, _limit("Time in the queue, and to send a body.", 0.001)
    ] = Settings.max_queue_seconds,
    max_run_seconds: Annotated[
        float, _seconds("Time in one run or between yields, before the worker is unready.")
    ] = Settings.max_run_seconds,
    max_cache_bytes: Annotated[
        int, _limit("Memory for the caches of one model's running requests.")
    ] = Settings.max_cache_bytes,
    max_context: Annotated[
        int, _limit("Tokens of prompt and reply, with --generate or --model.", 64)
    ] = MAX_CONTEXT,
    max_drain_seconds: Annotated[
        float, _seconds("Time to finish the accepted requests, after a signal.")
    ] = Settings.max_drain_seconds,
    max_connections: Annotated[int, _limit("Open connections.")] = Settings.max_connections,
    max_header_bytes: Annotated[
        int, _limit("Size of a request's line and headers.", 1024)
    ] = Settings.max_header_bytes,
    max_header_seconds: Annotated[
        float, _seconds("Time to send a request's headers.")
    ] = Settings.max_header_seconds,
    max_body_bytes: Annotated[
        int, _limit("Size of a body, after decompression too.")
    ] = Settings.max_body_bytes,
    max_elements: Annotated[int, _limit("Elements in one input.")] = Settings.max_elements,
    max_nesting: Annotated[int, _limit("Depth of the JSON.", 4, 256)] = Settings.max_nesting,
    ray: Annotated[
        bool, typer.Option("--ray", help="Run on Ray Serve: at RAY_ADDRESS, or on this machine.")
    ] = False,
    replicas: Annotated[int, typer.Option(min=1, help="With --ray.")] = 1,
    gpus_per_replica: Annotated[float, typer.Option(min=0, help="With --ray.")] = 0,
    route_prefix: Annotated[
        str | None,
        typer.Option(help="With --ray: the path to serve under. Default: /, or else /2, /3..."),
    ] = None,
) -> None:
    """Serve models over the Open Inference Protocol and OpenAI's routes.

    Set SHAPEBUCKETS_TOKEN to require a token. SIGHUP loads the models again.
    """
    flags = dict(locals())
    settings = Settings(
        **{f.name: flags[f.name] for f in dataclasses.fields(Settings) if f.name in flags}
    )
    if not ray and (replicas > 1 or gpus_per_replica or route_prefix):
        raise UserError("--replicas, --gpus-per-replica and --route-prefix need --ray")

    from .worker.hosting.loading import Selection

    selection = Selection(
        tuple(models or ()), generate, buckets, tuple(model or ()), max_context, fast_matmul
    )
    try:
        if warm_and_exit:
            from .worker import serving

            serving.warm_and_exit(selection, settings)
        elif ray:
            # Ray reads these on import.
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            if not os.environ.get("RAY_ADDRESS"):  # despite its name, this keeps Ray on loopback
                os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
            from .worker.on_ray import Placement, serve_on_ray

            placement = Placement(host, port, route_prefix, replicas, gpus_per_replica)
            serve_on_ray(selection, settings, placement)
        else:
            from .worker import server

            server.serve(selection, settings, host, port)
    except UserError as error:
        if log_format is LogFormat.TEXT:
            raise
        logging.getLogger(__name__).error("%s", error)
        raise typer.Exit(1) from None


@command
def tune(
    url: Annotated[str, typer.Argument(help="A worker, such as http://127.0.0.1:8000.")],
    rungs: Annotated[
        int | None,
        typer.Option(min=1, help="Rungs to add to the powers of two. Default: all that pay."),
    ] = None,
    power: Annotated[
        float | None,
        typer.Option(
            min=0.1, max=8, help="A call costs its bucket to this power. Default: the cost model."
        ),
    ] = None,
) -> None:
    """Print the best ladder for a worker's traffic, and what it would save."""
    from . import tune

    tune.run(url, rungs, power)


def run() -> None:
    if os.environ.get("SHAPEBUCKETS_PORT", "").startswith("tcp://"):
        del os.environ["SHAPEBUCKETS_PORT"]  # Kubernetes sets it for a Service of that name
    try:
        app(prog_name="shapebuckets")
    except UserError as error:
        sys.exit(f"shapebuckets: {error}")
