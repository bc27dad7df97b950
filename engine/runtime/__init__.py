"""A job's processes: rendezvous, watchdog, signals and devices."""
