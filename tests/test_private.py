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
