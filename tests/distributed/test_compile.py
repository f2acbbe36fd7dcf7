"""torch.compile sees each block whole, and compiles nothing anew in later steps."""

import pytest
import torch
from harness.models import Stack, language, llama, regression, sgd
from harness.oracle import OneRank, draw


def compiling(build, loss, how, graphs_check, backend_name="aot_eager"):
    def loop(run):
        torch.compiler.reset()
        model, graphs, counts = build(), [], []
        optimizer = sgd(model)
        blocks = model.blocks if isinstance(model, Stack) else model.model.layers

        def compiler(graph, inputs):
            graphs.append(sum("linear" in str(node.target) for node in graph.graph.nodes))
            return torch._dynamo.lookup_backend(backend_name)(graph, inputs)

        sharded = isinstance(run, OneRank)
        if sharded and how == "blocks before shard":
            for block in blocks:
                block.compile(backend=compiler, fullgraph=True)
        run.shard(model, optimizer)
        if sharded and how == "blocks after shard":
            for block in blocks:
                block.compile(backend=compiler, fullgraph=True)
        callable_ = torch.compile(model, backend=compiler) if sharded and how == "the model" else model
        for step in range(4):
            for rank in run.ranks:
                run.backward(callable_, loss(callable_, draw(rank, step)))
            run.note_gradients(model)
            optimizer.step()
            optimizer.zero_grad()
            counts.append(len(graphs))
        run.note_weights(model)
        if sharded:
            assert counts[0] == counts[-1], counts
            assert graphs_check(graphs), graphs

    return loop


HOWS = ["blocks before shard", "blocks after shard", "the model"]


@pytest.mark.parametrize(  # the compiler sees only whether the weights are resident
    ("stage", "backend"), [(1, "collective"), (2, "shared"), (3, "shared"), (3, "collective"), (3, "cuda")]
)
@pytest.mark.parametrize("how", HOWS)
def test_compiled_training_equals_the_oracle_with_one_graph_for_a_block(ranks, stage, backend, how):
    loop = compiling(Stack, regression, how, lambda graphs: graphs.count(2) == 1)  # a block has two linear layers
    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)


@pytest.mark.slow
@pytest.mark.parametrize("how", HOWS[1:])
def test_a_compiled_llama_equals_the_oracle(ranks, how):
    loop = compiling(lambda: llama(tie_word_embeddings=True), language, how, lambda graphs: graphs.count(7) == 1)
    ranks(2).runs_like_one_process(loop)


@pytest.mark.parametrize("how", HOWS[1:])
def test_casting_inputs_breaks_no_graph(ranks, how):
    ranks(1).play(compiling(Stack, regression, how, lambda graphs: 2 in graphs), precision="bf16")
