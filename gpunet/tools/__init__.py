"""Things done with a model: benchmarks, the paper's table, and the gradient check."""
