"""oneDNN Graph's model: operations on logical tensors, cut into partitions that are compiled and executed."""
