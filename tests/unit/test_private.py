"""Each private torch API still does what naught needs of it."""

import pytest
import torch

from naught import private


def test_a_dispatch_mode_sees_each_operator_and_what_it_writes_to():
    seen = []

    def handle(operator, args, kwargs):
        seen.append((private.operator_name(operator), len(private.written_arguments(operator, args, kwargs))))
        return operator(*args, **kwargs)

    with private.dispatch_mode(handle):
        tensor = torch.empty(2, 3).zero_()
        with private.without_dispatch_modes():
            statistics = torch.zeros(3), torch.ones(3)
        torch.native_batch_norm(tensor, None, None, *statistics, True, 0.1, 1e-5)
    assert seen == [("empty", 0), ("zero_", 1), ("native_batch_norm", 2)]


def test_a_tensor_without_memory_has_a_layout_and_can_become_ordinary():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise LookupError(str(func))

    tensor = private.tensor_without_memory(Hollow, torch.empty(4, 3, device="meta")[1:].t(), torch.device("cpu"))
    assert (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_cpu) == ((3, 3), (1, 3), 3, True)
    with pytest.raises(LookupError, match="neg"):
        tensor.neg()
    data = torch.ones(2)
    private.become_ordinary(tensor, data, Hollow)
    data.add_(1)
    assert (type(tensor), tensor.neg().tolist(), private.version(tensor)) == (torch.Tensor, [-2, -2], 0)


def test_the_users_of_a_storage_include_every_view():
    storage = torch.zeros(4).untyped_storage()
    alone = private.storage_users(storage)
    view = torch.empty(0).set_(storage)[1:].detach()
    assert private.storage_users(storage) > alone
    del view
    assert private.storage_users(storage) == alone


def test_the_version_counts_writes_through_views():
    tensor = torch.zeros(2)
    before = private.version(tensor)
    tensor[:1].add_(1)
    assert private.version(tensor) == before + 1


def test_an_uncompiled_hook_and_what_it_calls_are_not_traced_inside_a_compiled_function():
    seen = []

    def note(tensor):
        seen.append(torch.compiler.is_compiling())
        return tensor * 1

    @private.uncompiled
    def hook(tensor):
        return note(tensor)

    def work(weight, hook):
        loss = weight * 2
        loss.register_hook(hook)
        torch._dynamo.graph_break()
        loss.backward()

    for each in lambda tensor: note(tensor), hook:
        torch.compile(work, backend="eager")(torch.ones((), requires_grad=True), each)
    assert seen == [True, False]


def test_a_modules_own_attributes_leave_out_torchs_registries():
    module = torch.nn.Linear(2, 3)
    assert private.own_attributes(module) == {"training": True, "in_features": 2, "out_features": 3}


def test_the_innermost_saved_tensor_hooks_can_be_found():
    assert private.saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(id, id), torch.autograd.graph.saved_tensors_hooks(abs, len):
        assert private.saved_tensor_hooks() == (abs, len)


def test_a_backward_pass_tells_what_it_will_reach_and_when_it_ends():
    used, unused = (torch.ones(1, requires_grad=True) for _ in range(2))
    nodes, seen = [torch.autograd.graph.get_gradient_edge(leaf).node for leaf in (used, unused)], []

    def hook(_):
        private.after_backward(lambda: seen.append(used.grad.item()))
        seen.extend([private.backward_id() is not None, *map(private.will_run, nodes)])

    loss = used * 2
    loss.register_hook(hook)
    loss.backward()
    assert seen == [True, True, False, 2] and private.backward_id() is None


def test_accumulation_hooks_can_be_seen():
    parameter = torch.nn.Parameter(torch.ones(1))
    assert not private.has_accumulation_hooks(parameter)
    parameter.register_post_accumulate_grad_hook(print)
    assert private.has_accumulation_hooks(parameter)


def test_an_optimizer_can_step_without_its_hooks():
    parameter, calls = torch.nn.Parameter(torch.ones(1)), []
    parameter.grad = torch.ones(1)
    optimizer = torch.optim.SGD([parameter], lr=1)
    optimizer.register_step_post_hook(lambda *_: calls.append(parameter.item()))
    private.step_without_hooks(optimizer)
    optimizer.step()
    assert calls == [-1]


def test_a_modules_calls_can_be_taken_over_together_with_its_hooks():
    module, seen = torch.nn.Identity(), []
    module.register_forward_hook(lambda *call: seen.append(call[-1]), with_kwargs=True)
    assert [with_kwargs for _, with_kwargs in private.forward_hooks(module)] == [True]
    with private.around_calls(module, lambda run, x: run(x) if x else "skipped"):
        assert [module(0), module(1)] == ["skipped", 1]
    assert module(0) == 0 and seen == [1, 0]


def test_the_innermost_function_mode_can_be_left_for_a_while():
    with torch.overrides.BaseTorchFunctionMode() as mode:
        with private.outside_of(mode):
            assert not torch.overrides.has_torch_function((torch.ones(1),))
        assert torch.overrides.has_torch_function((torch.ones(1),))


def test_a_tensor_with_views_can_be_exchanged_for_one_with_a_history():
    leaf, tensor = torch.ones(2, requires_grad=True), torch.zeros(2)
    view = tensor[:1]
    private.exchange(tensor, leaf * 3)
    tensor.sum().backward()
    assert (tensor.tolist(), view.tolist(), leaf.grad.tolist()) == ([3, 3], [0], [3, 3])


def test_a_fake_tensor_has_a_size_and_a_device_but_no_memory():
    with private.fake_mode():
        huge = torch.empty(2**20, 2**20)
    product = huge @ torch.ones(2**20)
    assert (huge.untyped_storage().nbytes(), product.shape, product.device.type) == (2**42, (2**20,), "cpu")


def test_an_assertion_on_the_device_fails_with_its_message():
    private.assert_on_device(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="the reason"):
        private.assert_on_device(torch.tensor(False), "the reason")


def test_a_graph_shows_its_leaves_and_a_leaf_its_hooks():
    leaf = torch.ones(2, requires_grad=True)
    node = leaf.neg().grad_fn
    assert private.leaf_of(node) is None and private.leaf_of(node.next_functions[0][0]) is leaf
    assert not private.has_gradient_hooks(leaf)
    leaf.register_hook(torch.neg)
    assert private.has_gradient_hooks(leaf)


def test_modes_can_be_entered_again_elsewhere():
    seen = []
    with (
        torch.device("meta"),
        private.dispatch_mode(lambda call, args, kwargs: seen.append(call) or call(*args, **kwargs)),
    ):
        modes = private.active_modes()
    with modes():
        assert torch.empty(1).is_meta
    assert torch.empty(1).is_cpu and seen == [torch.ops.aten.empty.memory_format]


def test_some_forward_hooks_can_be_hidden_for_a_while():
    module, seen = torch.nn.Identity(), []
    hidden = module.register_forward_hook(first := lambda *_: seen.append("hidden"))
    module.register_forward_hook(lambda *_: seen.append("shown"))
    with private.hiding_forward_hooks(module, lambda hook: hook is first):
        module(1)
    module(1)
    hidden.remove()
    module(1)
    assert seen == ["shown", "hidden", "shown", "shown"]


def test_a_tensor_without_values_sends_its_operators_to_its_class():
    class Seven(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.tensor(7.0)

    tensor = private.tensor_without_values(Seven, (2**20, 2**20), torch.float32, torch.device("cpu"))
    with private.unguarded():
        assert tensor.shape == (2**20, 2**20) and tensor.sum() == 7
