"""What running needs: memory, steps, threads, the call gate, caches and logging."""
