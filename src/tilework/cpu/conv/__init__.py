"""Convolution and deconvolution on the contraction tile.

A deconvolution is a few ordinary convolutions, its *phases*, whose outputs interleave. A *method*
computes one such convolution on channels-last images, from weights in a form of its own.

- `plan` lists the implementations. `layer` and `choice` say what is to be done and by which method,
  `schedule` and `staging` turn that into steps, and `weights` prepares the weights. These run in Python.
- `direct` and `winograd` are the methods. Their kernels share `problem`, `table`, `rows`, `panels`,
  `padding`, `lookahead`, `stage` and `finish`. `pointwise` hands single taps to the matrix product instead.
- `backward` gives the gradient of src by the same methods, and `gradient` that of the weights.
- `separable` runs a convolution with its depthwise post-op.
"""
