"""`tilework bench hf:NAME`: a transformers model as a problem for the race.

- `checkpoint` finds the model, and keeps what is derived from it. `inputs` makes its arguments, and `sample`
  its results in f32 and its count of operations.
- `problems` are a forward pass and a generation, and `training` a step; `cases` reads them from the command.
- `pytorch` and `llama` are contenders; `export` and `conversion` write the files that peers run.

Only the processes that need PyTorch import it, since that takes seconds.
"""
