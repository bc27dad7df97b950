"""ParallelContext, the exchange, DeepSpeed, the training loop, checkpoints and metrics."""
