"""Winograd's convolution, which gives a patch of outputs from fewer products than it has taps in all.

A task transforms the inputs of a block of patches, multiplies by the transformed weights at each point,
and transforms the totals back while they are still in its cache. Only the height and the width are
transformed: taps along the depth are further input channels. All arithmetic is in f32.
"""
