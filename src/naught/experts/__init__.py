"""Expert parallelism: a mixture's experts are dealt over ranks, and tokens travel to them."""
