"""Each entry point takes sequence and expert parallelism, and trains a Mixtral as one process does."""

import lightning
import pytest
import torch
from harness.mixtures import mixture
from harness.models import VOCABULARY
from run_cases import PROGRAMS, naught_run, python, save_model, trainer_flags, weights
from torch.utils.data import DataLoader
from train_cases import metrics, prepare, run_job, sgd, train
from train_models import fine_tuning, saved
from trainer_cases import alone, on, same, size

import naught
from naught.integrations import deepspeed
from naught.integrations.accelerate import Accelerator
from naught.integrations.lightning import NaughtStrategy

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
BATCH, RATE = 4, 0.1
DATA = torch.randint(VOCABULARY, (BATCH, 9), generator=torch.Generator().manual_seed(0))  # an epoch is one step
MESHES = [{"sequence_parallel": 2}, {"expert_parallel": 2}, {"sequence_parallel": 2, "expert_parallel": 2}]


def built():
    torch.manual_seed(0)
    model = mixture(use_cache=False)
    return model, torch.optim.SGD(model.parameters(), RATE)


def rows(fields):
    return BATCH * fields.get("sequence_parallel", 1) // size()


def plain():
    model, optimizer = built()
    for _ in range(2):
        model(DATA, labels=DATA).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.state_dict())


def with_accelerate(fields):
    accelerator = Accelerator(cpu=True, naught=naught.Config(**fields))
    model, optimizer, loader = accelerator.prepare(*built(), DataLoader(DATA, rows(fields)))
    for ids in (ids for _ in range(2) for ids in loader):
        accelerator.backward(model(ids, labels=ids).loss)
        optimizer.step()
        optimizer.zero_grad()
    return model


def with_deepspeed(fields):
    config = {"train_batch_size": BATCH, "gradient_clipping": 0, "zero_optimization": {"stage": 3}}
    config["sequence_parallel_size"] = fields.get("sequence_parallel", 1)
    if "expert_parallel" in fields:
        config["expert_parallel"] = {"enabled": True, "autoep_size": fields["expert_parallel"]}
    model, optimizer = built()
    engine, _, loader, _ = deepspeed.initialize(model=model, optimizer=optimizer, training_data=DATA, config=config)
    for ids in (ids for _ in range(2) for ids in loader):
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()
    return model


class Language(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.optimizer = built()

    def training_step(self, ids):
        return self.model(ids, labels=ids).loss

    def configure_optimizers(self):
        return self.optimizer


def with_lightning(fields):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    strategy, module = NaughtStrategy(**fields), Language()
    trainer = lightning.Trainer(accelerator="cpu", devices=size(), strategy=strategy, max_epochs=2, **quiet)
    trainer.fit(module, DataLoader(DATA, rows(fields)))
    return module.model


def trained(library, fields):
    model = library(fields)
    assert bool(naught.report(model).expert_load) == ("expert_parallel" in fields)
    assert naught.data_size(model) == size() // fields.get("sequence_parallel", 1)
    return dict(naught.full_state_dict(model))


@pytest.mark.parametrize("library", [with_accelerate, with_deepspeed, with_lightning])
@pytest.mark.parametrize("fields", MESHES, ids=",".join)
def test_a_library_gives_the_weights_of_one_process(ranks, library, fields):
    for seen in on(ranks(2), trained, library, fields):
        same(seen, alone(plain))


@pytest.mark.halved
@pytest.mark.parametrize("fields", MESHES[1:], ids=",".join)
def test_naught_train_gives_the_losses_of_one_rank(ranks, tmp_path, fields):
    saved(tmp_path / "base", "mixtral", num_local_experts=4)
    common = {"deepspeed": sgd(tmp_path), "steps": 3, "sample": 0}
    train(expected := fine_tuning(tmp_path, output=str(tmp_path / "alone"), **common))
    job = prepare(given := fine_tuning(tmp_path, **common, **fields), 2)
    ranks(2).run(lambda rank: run_job(job) and None)
    for name in "loss", "grad_norm", "held_out_loss":
        same(metrics(given, name), metrics(expected, name))


@pytest.mark.slow
def test_naught_run_deals_the_experts_of_a_trainer_script(tmp_path):
    program = PROGRAMS / "for_trainer.py", save_model(tmp_path / "base", mixture(pad_token_id=0))
    python(tmp_path, *program, *trainer_flags("stock", 1))
    naught_run(tmp_path, "--ranks", 2, "--expert-parallel", 2, *program, *trainer_flags("out", 2))
    same(weights(tmp_path / "out"), weights(tmp_path / "stock"))
