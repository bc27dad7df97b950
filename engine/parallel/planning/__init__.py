"""What each layout would cost, and which to take: workload and hardware in, time and memory out."""
