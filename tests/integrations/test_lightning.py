"""Lightning's Trainer and Fabric on naught, against the stock ones in one process on the same batches."""

import re
from pathlib import Path

import lightning
import pytest
import torch
import torchmetrics
from harness import device, every_device
from harness.models import Stack, adamw, sgd
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, ModelPruning, StochasticWeightAveraging
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset
from trainer_cases import alone, example, launched, on, same, size, without_unpickling

import naught
from naught.integrations.lightning import NaughtStrategy

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
COLLECTIVE = {"transport": "collective"}


def loader(count=32):
    """A batch has the same 8 rows over all ranks, since the sampler deals them out in turn."""
    generator = torch.Generator().manual_seed(count)
    data = TensorDataset(torch.randn(count, 7, generator=generator), 3 * torch.randn(count, 1, generator=generator))
    sampler = torch.utils.data.DistributedSampler(data, shuffle=False) if size() > 1 else None
    return DataLoader(data, batch_size=8 // size(), sampler=sampler)


class Regression(lightning.LightningModule):
    def __init__(self, optimizer=sgd, home=Path()):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net, self.error, self.losses = None, torchmetrics.MeanSquaredError(), []

    def configure_model(self):
        if self.net is None:
            torch.manual_seed(0)
            self.net = Stack()

    def training_step(self, batch, index):
        loss = mse_loss(self.net(batch[0]).float(), batch[1].float())
        self.losses.append(self.trainer.strategy.reduce(loss.detach().clone()))
        return loss

    def validation_step(self, batch, index):
        for _ in range(2 * self.global_rank):  # as generation would, the ranks make different numbers of passes
            self.net(batch[0])
        self.error.update(self.net(batch[0]), batch[1])
        self.log("error", self.error)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(self)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Alternating(Regression):
    """Two optimizers, stepped and clipped by hand."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(super().training_step(batch, index))
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()

    def configure_optimizers(self):
        return [sgd(self.net.blocks), adamw(self.net.last)]


def trainer_of(fields, **changes):
    """The stock Trainer if `fields` is None."""
    options = {"max_epochs": 2, "logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    options |= {"use_distributed_sampler": False}  # it would shuffle
    strategy = "auto" if fields is None else NaughtStrategy(**fields)
    return lightning.Trainer(accelerator=device(), devices=size(), strategy=strategy, **options | changes)


def weights_of(model, fields):
    return dict(model.state_dict() if fields is None else naught.full_state_dict(model))


def fitted(fields, model, resume=None, **changes):
    trainer = trainer_of(fields, **changes)
    with without_unpickling():
        trainer.fit(model, loader(), loader(16), ckpt_path=resume)
    return weights_of(model, fields) | {"losses": model.losses[-4:], "error": trainer.callback_metrics["error"]}


CLIPPED = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}


@pytest.mark.halved
@pytest.mark.parametrize(
    ("fields", "build", "changes"),
    [
        ({}, Regression, {}),
        (COLLECTIVE, Regression, CLIPPED),
        ({"config": {"zero_optimization": {"stage": 1}}}, Regression, CLIPPED | {"precision": "64-true"}),
        (COLLECTIVE, Alternating, {}),
    ],
)
@every_device
def test_losses_metrics_and_weights_are_the_stock_trainers(ranks, fields, build, changes):
    expected = alone(fitted, None, build(), **changes)
    for seen in on(ranks(2), fitted, fields, build(), **changes):
        same(seen, expected)


def with_callback(folder, fields, kind):
    def run(resume=None):
        model = Regression()
        model.configure_model()
        callback = {
            "ema": lambda: EMAWeightAveraging(decay=0.7),
            "swa": lambda: StochasticWeightAveraging(0.01, swa_epoch_start=1),
            "pruning": lambda: ModelPruning("l1_unstructured", amount=0.2),
        }[kind]()
        options = {"callbacks": [callback, ModelCheckpoint(folder, "{epoch}", save_top_k=-1)], "max_epochs": 3}
        options |= {"enable_checkpointing": True, "gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}
        trainer_of(fields, **options).fit(model, loader(16), loader(8), ckpt_path=resume, weights_only=False)
        return weights_of(model, fields)

    seen = {"whole": run()}
    first = trainer_of(fields).validate(Regression(), loader(8), folder / "epoch=0.ckpt", False, weights_only=False)
    return seen | {"first": first, "resumed": run(folder / "epoch=1.ckpt")}


@pytest.mark.halved
@pytest.mark.parametrize("kind", ["ema", "swa", "pruning"])
def test_averaging_pruning_and_clipping_by_value_are_the_stock_trainers(ranks, tmp_path, kind):
    expected = alone(with_callback, tmp_path / "stock", None, kind)
    for seen in on(ranks(2), with_callback, tmp_path / "ours", COLLECTIVE, kind):
        same(seen, expected)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def cut_short(fields, sized):
    """Rank 1 has three batches, and so has the one process. Rank 0 has four."""
    batches = list(loader())[: 4 if size() > 1 and torch.distributed.get_rank() == 0 else 3]
    model, trainer = Regression(), trainer_of(fields, accumulate_grad_batches=2)
    trainer.fit(model, DataLoader(batches if sized else Stream(batches), batch_size=None), loader(16))
    return weights_of(model, fields) | {"steps": trainer.global_step, "error": trainer.callback_metrics["error"]}


@pytest.mark.parametrize("sized", [False, True])
def test_an_epoch_ends_on_all_ranks_when_one_has_no_more_batches(ranks, sized):
    expected = alone(cut_short, None, sized)
    for seen in on(ranks(2), cut_short, COLLECTIVE, sized):
        same(seen, expected)


def saving(folder, fields, resume=None):
    keep = ModelCheckpoint(folder, "{epoch}", monitor="epoch", mode="max", save_top_k=2, save_last=True)
    options = CLIPPED | {"max_epochs": 3, "enable_checkpointing": True, "callbacks": [keep]}
    return fitted(fields, Regression(adamw), resume, **options)


def test_a_run_resumes_on_another_number_of_ranks_and_unpickles_nothing(ranks, tmp_path):
    expected = alone(saving, tmp_path / "stock", None)
    on(ranks(2), saving, tmp_path / "two", COLLECTIVE)
    assert sorted(path.name for path in (tmp_path / "two").iterdir()) == ["epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt"]
    same(on(ranks(2), saving, tmp_path / "again", {"stage": 1}, tmp_path / "two/epoch=1.ckpt")[1], expected)
    try:  # Lightning starts a process group even for one rank.
        same(alone(saving, tmp_path / "one", {}, tmp_path / "two/epoch=1.ckpt"), expected)
        with pytest.raises(naught.CheckpointError, match="another strategy wrote it"):
            alone(saving, tmp_path / "one", {}, tmp_path / "stock/epoch=1.ckpt")
    finally:
        torch.distributed.destroy_process_group()


def in_phases(folder, fields):
    model, best = Regression(adamw), ModelCheckpoint(folder, monitor="epoch", save_weights_only=True)
    trainer = trainer_of(fields, enable_checkpointing=True, callbacks=[best])
    errors = [trainer.validate(model, loader(16), verbose=False)[0]["error"]]
    trainer.fit(model, loader())
    errors.append(trainer.validate(model, loader(16), ckpt_path="best", verbose=False, weights_only=False)[0]["error"])
    trainer_of(fields).fit(model, loader())
    return weights_of(model, fields) | {"errors": errors}


def test_a_model_validates_fits_goes_back_to_its_best_and_fits_with_a_new_optimizer(ranks, tmp_path):
    expected = alone(in_phases, tmp_path / "stock", None)
    for seen in on(ranks(2), in_phases, tmp_path / "ours", COLLECTIVE):
        same(seen, expected)


def update_in(precision):
    model, fields = Regression(), {"loss_scale": 64, "precision": "fp16"} if precision == "16-true" else {}
    model.configure_model()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    after = fitted(fields if precision else None, model, precision=precision, accumulate_grad_batches=4, max_epochs=1)
    return torch.cat(
        [(after[name] - weight).flatten() for name, weight in before.items()]
    ), model.net.first.weight.dtype


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-true", torch.float16)])
def test_half_precision_computes_in_it_and_updates_the_masters(ranks, precision, dtype):
    expected, _ = alone(update_in, None)
    for update, computed_in in on(ranks(2), update_in, precision):
        assert computed_in == dtype
        assert (update - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()


def in_fabric(fields, folder, resume=False):
    fabric = lightning.Fabric(
        accelerator="cpu", devices=size(), strategy=NaughtStrategy(**fields) if fields else "auto"
    )
    fabric.launch()
    torch.manual_seed(0)
    with fabric.init_module():
        model = Stack()
    if resume:  # Fabric allows both orders.
        model = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(sgd(model))
    else:
        model, optimizer = fabric.setup(model, sgd(model))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}
    if resume:
        with without_unpickling():
            assert fabric.load(folder, state) == {"note": "kept"}
    rows = 8 // (naught.data_size(model) if fields else 1)
    batches = list(fabric.setup_dataloaders(DataLoader(loader(64).dataset, batch_size=rows)))
    for step in range(state["step"], 4):
        for index, (x, y) in enumerate(batches[2 * step : 2 * step + 2]):
            with fabric.no_backward_sync(model, enabled=index == 0):
                fabric.backward(mse_loss(model(x), y))
        norm = fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step == 1:
            fabric.save(folder, state | {"step": 2, "note": "kept"})
    return weights_of(model.module, fields) | {"norm": norm}


def test_fabric_accumulates_clips_and_resumes_like_one_process(ranks, tmp_path):
    expected = alone(in_fabric, None, tmp_path / "stock")
    assert expected["norm"] > 0.5
    split = {"tensor_parallel": 2, "tensor_plan": {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}}
    for fields, resume in (COLLECTIVE, False), ({"stage": 2}, True), (split, True):
        for seen in on(ranks(2), in_fabric, fields, tmp_path / "ours", resume):
            same(seen, expected)


class OwnPrecision(MixedPrecision):
    pass


@pytest.mark.parametrize(
    ("fields", "changes", "message"),
    [
        ({}, {"plugins": [AsyncCheckpointIO()]}, "plugin AsyncCheckpointIO"),
        ({}, {"plugins": [OwnPrecision("bf16-mixed", "cpu")]}, "plugin OwnPrecision"),
        ({"precision": "fp16"}, {"precision": "bf16-mixed"}, 'precision="bf16-mixed" contradicts'),
        ({"pipeline_parallel": 2}, {}, "pipeline_parallel=2"),
        ({"find_unused_parameters": True}, {}, "no option 'find_unused_parameters'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, changes, message):
    with launched(), pytest.raises(naught.ConfigError, match=message):
        trainer_of(fields, **changes).fit(Regression(), loader())


@pytest.mark.parametrize("name", ["lightning_trainer.py", "lightning_fabric.py"])
def test_the_example_learns(ranks, tmp_path, name):
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", on(ranks(2), example, name, tmp_path)[0]))
    assert last < first / 2
    assert list(tmp_path.rglob("naught-checkpoint.json"))
