"""The differential test can fail, says so with a small case, and leaves no part of `Config` out by accident."""

import dataclasses

import pytest
from harness.differential import cases, operations, specs
from harness.differential.cases import Case, Mismatch, compare, in_one_process
from harness.differential.operations import Batches, Clip, Loop, Step, Train, ZeroGrad
from harness.differential.shrinking import shrink
from harness.differential.specs import Model

import naught

NOT_DRAWN = {
    *("device", "transport", "offload_folder", "timeout"),  # the backend and the session set these
    *("quantize", "keep_fp32", "state_precision"),  # change the result on purpose
    *(
        "sequence_parallel",
        "expert_parallel",
        "expert_plan",
        "sequence_tile",
    ),  # need models of their own kind
}


def test_every_field_of_config_is_drawn_or_left_out_on_purpose():
    model, layout = Model(precision="fp16", half_gradients=True), specs.Layout((("tensor_parallel", 2),))
    drawn = {*specs.LAYOUT_FIELDS, *model.config(layout, "folder")}
    assert drawn | NOT_DRAWN == {field.name for field in dataclasses.fields(naught.Config)}


def test_a_seed_gives_one_case_which_prints_as_python():
    for seed in range(20):
        assert eval(repr(Case.draw(seed)), vars(cases) | vars(operations) | vars(specs) | {"inf": float("inf")}) == (
            Case.draw(seed)
        )


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
@pytest.mark.parametrize("optimizer", specs.OPTIMIZERS)
def test_one_micro_batch_that_is_lost_in_one_step_of_four_is_beyond_the_tolerance(precision, optimizer):
    def observed(counts):
        steady = Loop(body=(Train(batches=Batches((2,))), Step(), ZeroGrad()), times=3)
        program = (steady, Train(batches=Batches(counts)), Step(), ZeroGrad())
        notes = in_one_process(Case(2, (Model(precision=precision, optimizers=(optimizer,)),), program))
        return {(clock, rank): each for (clock, rank), each in notes.items() if rank is None}

    compare([observed((2,))], observed((2,)))
    with pytest.raises(Mismatch, match="updates"):
        compare([observed((2, 1))], observed((2,)))


def test_shrinking_leaves_only_what_the_failure_needs():
    def check(case):
        assert not (case.size > 1 and "Clip(" in repr(case))

    case = next(case for case in map(Case.draw, range(99)) if case.size > 2 and Clip in map(type, case.program))
    assert shrink(case, AssertionError(), check, seconds=60)[0] == Case(size=2, program=(Clip(),))
