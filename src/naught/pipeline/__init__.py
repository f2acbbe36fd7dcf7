"""Pipeline parallelism: a model cut into chunks, and the schedules that run micro-batches through them."""
