"""The array functions: arrays in, arrays out."""
