"""What `bench` runs when given no problem: the matrix products of one BERT-base encoder layer."""

from dataclasses import replace

from tilework.cli.cases import Case, read_cases

HEADING = "BERT-base encoder layer, 128 tokens"

_RESIDUAL = "--attr-post-ops=add:{dt}:per_tensor"
_PRODUCTS = {
    "QKV": "--bia-dt={dt} 128x768:768x2304",
    "scores": "--wtag=acb 12x128x64:12x64x128",  # keys are stored a token to a row
    "context": "12x128x128:12x128x64",
    "output + residual": f"--bia-dt={{dt}} {_RESIDUAL} 128x768:768x768",
    "up + GELU": "--bia-dt={dt} --attr-post-ops=gelu_erf 128x768:768x3072",
    "down + residual": f"--bia-dt={{dt}} {_RESIDUAL} 128x3072:3072x768",
}


def layer_cases() -> list[Case]:
    return [
        replace(case, name=f"{dt} {name}")
        for dt in ("f32", "bf16")
        for name, arguments in _PRODUCTS.items()
        for case in read_cases(["matmul", f"--dt={dt}", *arguments.format(dt=dt).split()])
    ]
