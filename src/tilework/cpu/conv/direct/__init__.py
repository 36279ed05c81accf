"""Direct convolution: each tap is one product of a batch, whose rows are pixels wherever they lie.

There is no im2col buffer. A task lists where each tap of its pixels falls (`table`), with one row of
zeros standing for all padding, so tiles run on across the ends of rows and images and know no borders.
"""
