"""The commands and their own options. benchdnn's arguments pass through in order, since order matters."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal

import tilework as tw
from tilework import jit
from tilework.cli import check as checking
from tilework.cli.bench import layer, model
from tilework.cli.bench.race import Settings
from tilework.cli.bench.run import Lineup, captions, measure
from tilework.cli.cases import read_cases
from tilework.cli.contenders.gpu import GPU_PEERS, TileworkOnGpu, gpu_call
from tilework.cli.contenders.limits import LIMITS
from tilework.cli.contenders.ours import Tilework, primitive_call
from tilework.cli.contenders.peers import PEERS, choose_peers
from tilework.cli.contenders.runtimes import RUNTIMES, TileworkSession
from tilework.cli.drivers import DRIVERS
from tilework.cli.hf import cases as pretrained
from tilework.cli.hf.llama import LlamaCpp
from tilework.cli.hf.phases import by_phase
from tilework.cli.outcome import Failure
from tilework.cli.replay.gains import Gains
from tilework.cli.replay.log import Log
from tilework.cli.words import BadInput
from tilework.runtime import disk_cache

app = typer.Typer(
    help="Inspect, check and time Tilework's primitives.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_PASS_THROUGH = {"ignore_unknown_options": True}
_REPLAY_ROUNDS = 5
_hf_option = partial(typer.Option, rich_help_panel="Options for hf:NAME")
Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="DRIVER [OPTION|PROBLEM]...",
        help=f"A driver ({', '.join(DRIVERS)}), then benchdnn's options, problems and --batch=FILE.",
        show_default=False,
    ),
]


class Engine(StrEnum):
    cpu = "cpu"
    gpu = "gpu"


EngineOption = Annotated[Engine, typer.Option(help="Where a driver's problems run.")]


class Api(StrEnum):
    array = "array"
    primitive = "primitive"


@app.command()
def info() -> None:
    """Show the version, the hardware in use and the peers that are installed."""
    _print_facts(
        {
            "Tilework": tw.__version__,
            "CPU": jit.host_cpu_name(),
            "Target": jit.current_target().name,
            "Available targets": ", ".join(target.name for target in jit.host_targets()),
            "Threads": tw.get_num_threads(),
            "Kernel cache": disk_cache.directory(),
            "LLVM": jit.LLVM_VERSION,
            **{
                peer.title: peer.locate() or "not found"
                for peer in (*PEERS.values(), *RUNTIMES.values(), LlamaCpp())
            },
        }
    )


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Delete the kernels first.")] = False) -> None:
    """Show the disk cache of compiled kernels."""
    if clear:
        disk_cache.clear()
    entries, nbytes = disk_cache.usage()
    _print_facts({"Directory": disk_cache.directory(), "Entries": entries, "Size": decimal(nbytes)})


@app.command(context_settings=_PASS_THROUGH)
def check(arguments: Arguments = None, engine: EngineOption = Engine.cpu) -> None:
    """Compare primitives with their float64 reference.

    Example: tilework check matmul --dt=f32,bf16 --attr-post-ops=relu 10x30:30x20
    """
    with _one_line_errors():
        cases = read_cases(arguments or [])
        make_call = gpu_call if _is_on_gpu(engine) else primitive_call
    if not checking.check(cases, Console(highlight=False), make_call):
        raise typer.Exit(1)


@app.command(context_settings=_PASS_THROUGH)
def bench(
    arguments: Arguments = None,
    peers: Annotated[str, typer.Option(help=f"all, none, or a list such as {','.join(PEERS)}.")] = "all",
    threads: Annotated[int | None, typer.Option(min=1, help="For every contender.")] = None,
    api: Annotated[Api, typer.Option(help="Call array functions, or a bound primitive.")] = Api.array,
    engine: EngineOption = Engine.cpu,
    cold: Annotated[bool, typer.Option("--cold", help="Keep the weights out of the caches.")] = False,
    time: Annotated[
        float | None,
        typer.Option(min=0, max=3600, help="Seconds per contender and case: 0.25, or 1 for hf:."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that this time is split into.")] = 7,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    dtype: Annotated[str, _hf_option(help="A list of f32, bf16 and f16. By default, the model's own.")] = "",
    weights: Annotated[str, _hf_option(help="A list of none, int8 and int4.")] = "",
    skip_padding: Annotated[
        bool, _hf_option("--skip-padding", help="Use sentences of mixed length.")
    ] = False,
    compile: Annotated[bool, _hf_option("--compile", help="Time torch.compile, not optimize.")] = False,
    train: Annotated[
        bool, _hf_option("--train", help="Time a step of training, with torch.compile.")
    ] = False,
) -> None:
    """Time problems beside the hardware's limit and other libraries; by default, a BERT-base layer.

    Example: tilework bench matmul --dt=bf16 128x768:768x3072

    An ONNX file is timed beside onnxruntime and openvino, with the sizes that its inputs leave open.

    Example: tilework bench model.onnx 1x16 8x128

    hf:NAME, from the Hugging Face Hub or a folder, is timed beside torch, inductor, onnxruntime and openvino,
    or as a language model beside torch, llama.cpp and llama.cpp-flash. Sizes are BATCHxLENGTH+NEW_TOKENS.

    Example: tilework bench hf:HuggingFaceTB/SmolLM2-135M 1x128+32 --weights=none,int8,int4
    """
    words, options = arguments or [], pretrained.Options(dtype, weights, skip_padding, compile, train)
    is_pretrained = bool(words) and words[0].startswith(pretrained.PREFIX)
    with _one_line_errors():
        if any(options) and not is_pretrained:
            raise BadInput("--dtype, --weights, --skip-padding, --compile and --train apply only to hf:NAME")
        if is_pretrained or (words and words[0].endswith(".onnx")):
            if cold or api is not Api.array:
                raise BadInput("--cold and --api do not apply to a model")
            if engine is Engine.gpu:
                raise BadInput("--engine=gpu does not apply to a model: graphs run only on the CPU")
            lineup = (
                pretrained.read_lineup(words, options, peers) if is_pretrained else _of_file(words, peers)
            )
        else:
            lineup = _of_driver(words, peers, api, engine)
    seconds = (1 if is_pretrained else 0.25) if time is None else time
    settings = Settings(threads or tw.get_num_threads(), seconds, rounds, cold)
    report = measure(*lineup, settings, LIMITS if engine is Engine.cpu else ())
    report = replace(report, results=[row for result in report.results for row in by_phase(result)])
    report = replace(report, gpu=tw.Engine("gpu").device.name) if engine is Engine.gpu else report
    cases = [result.case for result in report.results]
    if as_json:
        typer.echo(json.dumps(report.as_json(), indent=2))
    else:
        heading, labels = captions(cases) if arguments else (layer.HEADING, [case.name for case in cases])
        report.print(Console(highlight=False), heading, labels)
    if any(isinstance(result.ours, Failure) and result.ours.is_fatal for result in report.results):
        raise typer.Exit(1)


@app.command()
def replay(
    log: Annotated[Path, typer.Argument(help="The output of a program that ran with ONEDNN_VERBOSE=1.")],
    threads: Annotated[
        int | None, typer.Option(min=1, help="By default the log's, if there are so many.")
    ] = None,
    time: Annotated[float, typer.Option(min=0, max=3600, help="Seconds per library and problem.")] = 0.1,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Run the problems of a oneDNN log, and show what Tilework would gain on each and in all."""
    with _one_line_errors():
        found = Log.read(log)
    threads = threads or min(found.threads or tw.get_num_threads(), tw.get_num_threads())
    peers = [peer for peer in [PEERS["onednn"]] if peer.locate()]
    gains = Gains.of(found, peers, Settings(threads, time, _REPLAY_ROUNDS, cold=False))
    if as_json:
        typer.echo(json.dumps(gains.as_json(), indent=2))
    else:
        gains.print(Console(highlight=False))


def _of_file(words: list[str], peers: str) -> Lineup:
    rivals = choose_peers(peers, RUNTIMES)
    return Lineup(model.read_cases(words), TileworkSession(), rivals)


def _of_driver(words: list[str], peers: str, api: Api, engine: Engine) -> Lineup:
    cases = read_cases(words) if words else layer.layer_cases()
    if _is_on_gpu(engine):
        return Lineup(cases, TileworkOnGpu(), choose_peers(peers, GPU_PEERS))
    return Lineup(cases, Tilework(api.value), choose_peers(peers))


def _is_on_gpu(engine: Engine) -> bool:
    try:
        return tw.Engine(engine.value).kind == "gpu"
    except tw.Unimplemented as reason:
        raise BadInput(f"--engine: {reason}") from None


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None


def _print_facts(facts: dict[str, object]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        typer.echo(f"{name:{width}}  {value}")
