"""The backward pass of attention. It computes the weights again, a panel of rows at a time.

With P for the weights and D for the dropout:

    dP = D(dO @ V^T)     dS = P * (dP - rowsum(P * dP))     dQ = dS @ K     dK = dS^T @ Q     dV = D(P)^T @ dO

- `panel` takes some rows through their keys. It gives their dQ, and leaves P and dS in a record.
- `keys` adds a record into dK, dV and the mask's gradient, for any range of the keys.
- `plan` turns descriptors into steps, `program` shares out the work, and `problem` has parameters and memory.
"""
