"""The trainer: its loop, tasks, optimizer, moving average and DeepSpeed adapter."""
