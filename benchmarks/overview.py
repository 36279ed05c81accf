"""Times each family of work beside its fastest peer, prints a table, and draws docs/performance.svg.

    python benchmarks/overview.py

It needs the `bench` extra and the other peers of docs/cli.md. It downloads four models, and takes about 17
minutes.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

CHART = Path(__file__).parents[1] / "docs" / "performance.svg"
NEAR_LIMIT = 0.85  # from this share of the hardware's limit on, no library can be much faster

MINILM, BERT = "hf:sentence-transformers/all-MiniLM-L6-v2", "hf:google-bert/bert-base-uncased"
RESNET, SMOLLM = "hf:microsoft/resnet-50", "hf:HuggingFaceTB/SmolLM2-135M"
INT8 = "--dt=f32:s8:f32 --attr-scales=wei:per_oc --attr-quantize-src=row"
INT4 = "--dt=f32:s4:f32 --attr-scales=wei:per_ocic:f32:32x1 --attr-quantize-src=32"
LAYERS = "mb1ic3oc64ih224kh7sh2ph3 mb8ic256oc64ih28kh1 mb3ic40oc72ih37kh3sh2ph1 mb1g144ic144oc144ih56kh3ph1"
CONVOLUTIONS = f"{LAYERS} mb5ic19oc50ih31kh5ph2 mb1ic512oc512ih7kh3ph1"
FAST_PEERS = "--peers=onnxruntime,openvino"


def heads(queries: int, keys: int, depth: int, count: int, shared: int) -> str:
    return f"1x{count}x{queries}x{depth}:1x{shared}x{depth}x{keys}:1x{shared}x{keys}x{depth}"


ATTENTIONS = f"{heads(384, 384, 64, 12, 12)} {heads(177, 177, 40, 5, 5)}"

OPERATIONS = {
    "Dense products": [
        "matmul --dt=f32,bf16 1024x1024:1024x1024 197x768:768x1000 333x517:517x129 4096x256:256x10"
        " --bia-dt=f32 --attr-post-ops=gelu_erf 128x768:768x3072 --dt=u8:s8:f32 128x768:768x3072"
    ],
    "Small calls": ["matmul 1x64:64x64 16x16:16x16 512x12x20:512x20x12", "lnorm --flags=CH 1x768"],
    "One row, from memory": [
        f"matmul --cold 1x4096:4096x11008 {INT8} 1x4096:4096x11008 {INT4} 1x4096:4096x11008"
    ],
    "16 to 64 rows of int4": [f"matmul {INT4} 16x4096:4096x4096 37x1536:1536x2000 64x4096:4096x4096"],
    "Convolution, 3x3 in f32": ["conv mb1ic64oc64ih56kh3ph1 mb8ic128oc128ih28kh3ph1 mb2ic48oc56ih35kh3ph1"],
    "Other convolutions": [f"conv --dt=f32,bf16 {CONVOLUTIONS}"],
    "Attention": [
        f"sdpa --dt=f32,bf16 {ATTENTIONS} {heads(1, 4096, 128, 32, 8)}"
        f" --mask_type=causal_top_left {heads(2048, 2048, 128, 16, 4)}"
    ],
    "Softmax, norms, activations": [
        "softmax 512x384 333x1237 8x151936",
        "lnorm --flags=CH 384x768 1531x200",
        "eltwise --alg=gelu_erf,tanh 128x3072",
    ],
    "Reorder": ["reorder --dtag=axb --ddt=f32,bf16 1x256x56x56 8x3x224x224 5x37x29x31"],
    "Pooling": ["pool --alg=max,avg_np --tag=axb,abx mb1ic64ih112kh3sh2ph1 mb5ic37ih45kh2sh2"],
    "Recurrent networks": [
        "rnn --alg=VANILLA_LSTM,LBR_GRU t100mb1_sic128 l2t25mb16_sic200 t20mb64_sic512",
    ],
    "Convolution, backward": [f"conv --peers=onednn --dir=BWD_D,BWD_WB {CONVOLUTIONS}"],
    "Other backward passes": [
        "softmax --dir=BWD_D 512x384 333x1237",
        "lnorm --dir=BWD_DW --flags=CH 384x768 1531x200",
        "pool --dir=BWD_D mb5ic37ih45kh3sh2ph1",
        "rnn --dir=BWD_DW --alg=VANILLA_LSTM l2t25mb16_sic200",
        f"sdpa --dir=BWD_D {ATTENTIONS}",
    ],
}
MODELS = {
    "Encoders and ResNet-50, optimize": [
        f"{MINILM} 1x16 3x45 8x128 --dtype=f32,bf16 {FAST_PEERS}",
        f"{BERT} --dtype=f32,bf16 --peers=openvino",
        f"{RESNET} {FAST_PEERS}",
    ],
    "The same, torch.compile": [
        f"{MINILM} 1x16 8x128 --compile",
        f"{BERT} --dtype=f32,bf16 --compile",
        f"{RESNET} --compile",
    ],
    "SmolLM2: prefill, decode and in all": [
        f"{SMOLLM} --weights=none,int8,int4 --peers=llama.cpp,llama.cpp-flash"
    ],
    "A training step": [f"{MINILM} 8x128 --train"],
}


class Case(NamedTuple):
    arguments: str
    ratio: float  # the fastest peer's time over Tilework's
    share: float  # of the hardware's limit


def measure(command: str, seconds: float) -> list[Case]:
    options = ["--json", "--rounds=5", f"--time={seconds}"]
    report = subprocess.check_output([sys.executable, "-m", "tilework", "bench", *command.split(), *options])
    return [
        Case(
            f"{case['driver']} {case['arguments']}", min(case["ratios"].values()), case["share_of_limit"] or 0
        )
        for case in json.loads(report)["cases"]
        if case["ratios"]  # on some CPUs, no peer runs bf16
    ]


def mean(cases: list[Case]) -> float:
    return statistics.geometric_mean(case.ratio for case in cases)


def tabulate(families: dict[str, list[Case]]) -> None:
    print("| Family | Cases | Geometric mean | Lowest | Which is |\n|---|---|---|---|---|")
    for name, cases in families.items():
        worst = min(cases, key=lambda case: case.ratio)
        print(f"| {name} | {len(cases)} | {mean(cases):.2f}x | {worst.ratio:.2f}x | `{worst.arguments}` |")


def draw(families: dict[str, list[Case]]) -> None:
    figure = Figure(figsize=(8.5, 1.3 + 0.3 * len(families)), layout="constrained")
    axes = figure.subplots()
    dots = [(row, case) for row, cases in enumerate(families.values()) for case in cases]
    for label, face, is_near in (
        ("a case", "C0", False),
        (f"at {NEAR_LIMIT:.0%} of the limit", "white", True),
    ):
        chosen = [(case.ratio, row) for row, case in dots if (case.share >= NEAR_LIMIT) == is_near]
        axes.plot(
            *zip(*chosen, strict=True), "o", color="C0", markerfacecolor=face, markersize=5, label=label
        )
    means = [*map(mean, families.values())]
    axes.plot(means, range(len(families)), "k|", markersize=14, markeredgewidth=2, label="geometric mean")
    axes.axvline(1, color="C3", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.8, 1, 1.5, 2, 3, 4, 6], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(families)), families)
    axes.invert_yaxis()
    axes.set_xlabel("The fastest peer's time over Tilework's: right of the red line, Tilework is faster")
    axes.grid(color="0.9")
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    measured = {
        name: [case for command in commands for case in measure(command, seconds)]
        for group, seconds in ((OPERATIONS, 0.15), (MODELS, 0.6))
        for name, commands in group.items()
    }
    tabulate(measured)
    draw(measured)
