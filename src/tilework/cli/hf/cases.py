"""From `hf:NAME SIZE...` and its options to cases, and to the contenders that can run them."""

import importlib.util
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tilework.cli.bench.run import Lineup
from tilework.cli.cases import Case
from tilework.cli.contenders.contender import Peer
from tilework.cli.contenders.peers import choose_peers
from tilework.cli.contenders.runtimes import RUNTIMES
from tilework.cli.hf.checkpoint import TORCH_TYPES, Checkpoint
from tilework.cli.hf.inputs import NEW_TOKENS, Size
from tilework.cli.hf.llama import LlamaCpp, LlamaCppFlash
from tilework.cli.hf.problems import CODE_BITS, Generation, Pretrained
from tilework.cli.hf.pytorch import Compiled, Eager, Inductor, Optimized
from tilework.cli.hf.sentences import SENTENCES
from tilework.cli.hf.training import Training
from tilework.cli.words import BadInput, Word
from tilework.errors import InvalidArguments

PREFIX = "hf:"


class Options(NamedTuple):
    dtype: str = ""
    weights: str = ""
    skip_padding: bool = False
    compile: bool = False
    train: bool = False


def read_lineup(arguments: Sequence[str], options: Options, peers: str) -> Lineup:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise BadInput("timing this model needs torch and transformers: pip install 'tilework[bench]'")
    dtypes = _choices("--dtype", options.dtype, TORCH_TYPES)
    weights = _choices("--weights", options.weights, ["none", *CODE_BITS])
    if (options.compile or options.train) and (weights or options.skip_padding):
        raise BadInput(
            "--weights and --skip-padding are options of optimize, which --compile and --train replace"
        )
    name, sizes = Word(arguments[0]), []
    for word in map(Word, arguments[1:]):
        with word.blamed():
            if word.text.startswith("-"):
                raise InvalidArguments("unknown option; see tilework bench --help")
            sizes.append(Size.parse(word.text))

    with name.blamed():
        checkpoint = Checkpoint(name.text.removeprefix(PREFIX))
        if options.train and any(size.new for size in sizes):
            raise InvalidArguments("--train takes no +NEW")
        if checkpoint.generates and not options.train and (options.compile or options.skip_padding):
            raise InvalidArguments("--compile and --skip-padding do not apply to a language model")
        if not checkpoint.generates and any(size.new for size in sizes):
            raise InvalidArguments("only a causal language model takes +NEW")
    rivals = choose_peers(peers, {peer.name: peer for peer in _peers(checkpoint, options)})
    sizes = sizes or [Size(len(SENTENCES) if options.skip_padding else 1, 0, 0)]
    variants = itertools.product(
        sizes, dtypes or ["f32" if options.train else checkpoint.dtype], weights or ["none"]
    )
    cases = [_case(name.text, checkpoint, *variant, options) for variant in variants]
    return Lineup(cases, Compiled() if options.compile or options.train else Optimized(), rivals)


def _choices(option: str, text: str, known: Collection[str]) -> list[str]:
    chosen = text.split(",") if text else []
    if unknown := [each for each in chosen if each not in known]:
        raise BadInput(f"{option}: unknown value {unknown[0]!r}; choose from {', '.join(known)}")
    return chosen


def _case(name: str, checkpoint: Checkpoint, size: Size, dtype: str, weights: str, options: Options) -> Case:
    kind, coding = Pretrained, None if weights == "none" else weights
    if checkpoint.generates and not options.train:
        kind, size = Generation, size._replace(new=size.new or NEW_TOKENS)
    try:
        problem = (
            Training(checkpoint, size, dtype)
            if options.train
            else kind(checkpoint, size, dtype, coding, options.skip_padding)
        )
    except Exception as error:  # transformers has its own, for every way in which a folder can be wrong
        raise BadInput(
            f"{name} {size}: {str(error).strip() or type(error).__name__}".splitlines()[0]
        ) from None
    if (tokens := problem.feed.get("input_ids")) is not None:
        size = size._replace(length=tokens.shape[1])
    flags = {
        f"--weights={weights}": coding,
        "--skip-padding": options.skip_padding,
        "--compile": options.compile,
        "--train": options.train,
    }
    return Case(name, (f"--dtype={dtype}", *filter(flags.get, flags)), str(size), "", problem)


def _peers(checkpoint: Checkpoint, options: Options) -> Iterator[Peer]:
    yield Eager()
    if checkpoint.generates and not options.train:
        yield from (LlamaCpp(), LlamaCppFlash())
    elif options.compile or options.train:  # only they too read live weights
        yield Inductor(freezes=False)
    else:
        yield from (Inductor(freezes=True), *RUNTIMES.values())
