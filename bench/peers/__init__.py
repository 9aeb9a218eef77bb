"""The other runtimes that the benchmark times. Each runs in a worker process."""
