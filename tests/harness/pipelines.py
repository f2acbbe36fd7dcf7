"""A training loop through `naught.forward_backward`, checked on each rank against plain accumulation."""

import torch
import torch.nn.functional as F

import naught
from harness import device, on_device
from harness.models import VOCABULARY, sgd
from harness.oracle import draw
from harness.ranks import transport_of


def tokens(generator):
    """Micro-batches differ in both dimensions, and some rows are padded."""
    rows, length = (int(torch.randint(low, low + 3, (), generator=generator)) for low in (2, 6))
    ids = torch.randint(VOCABULARY, (rows, length), generator=generator)
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def language_loss(model, batch):
    return model(**batch).loss


def points(generator):
    rows = int(torch.randint(3, 6, (), generator=generator))
    return torch.randn(rows, 7, generator=generator), torch.randn(rows, 1, generator=generator)


def squared_error(model, batch):
    prediction = model(batch[0]).float()
    return F.mse_loss(prediction, batch[1].to(prediction.device))


def train_beside_the_oracle(
    build, loss_fn, batch, micro_batches=3, calls=1, steps=2, tolerance=1e-5, resume=None, **fields
):
    """Run on every rank. `micro_batches` is a number, or one for each data rank.

    `resume` is a folder and other fields: the last step is then a new model's, from a checkpoint in that folder.
    """

    def same(value, wanted, what):
        torch.testing.assert_close(
            value, wanted, rtol=tolerance, atol=tolerance, check_device=False, msg=lambda text: f"{what}: {text}"
        )

    def built():
        torch.manual_seed(0)
        model = build()
        return model, sgd(model)

    (model, optimizer), (oracle, plain) = built(), built()
    on_device(oracle)
    naught.shard(model, optimizer, **{"device": device()} | fields)
    for step in range(steps):
        if resume and step == steps - 1:
            naught.save(resume[0], model, optimizer)
            naught.close(model)
            model, optimizer = naught.shard(*built(), device=device(), **resume[1])
            naught.load(resume[0], model, optimizer)
        me, size = naught.data_rank(model), naught.data_size(model)
        counts = [micro_batches] * size if isinstance(micro_batches, int) else micro_batches[:size]
        for call in range(calls):
            data = on_device([[batch(draw(r, step, 10 * call + i)) for i in range(n)] for r, n in enumerate(counts)])
            means = [torch.stack([loss_fn(oracle, each) for each in batches]).mean() for batches in data]
            (sum(means) / size).backward()
            same(naught.forward_backward(model, loss_fn, data[me]), means[me].detach(), "the loss")
        same(naught.clip_grad_norm_(model, 0.5), torch.nn.utils.clip_grad_norm_(oracle.parameters(), 0.5), "the norm")
        for (name, wanted), parameter in zip(oracle.named_parameters(), model.parameters(), strict=True):
            if step == 0:
                same(naught.full_grad(parameter), wanted.grad, f"the gradient of {name}")
        for each in optimizer, plain:
            each.step()
            each.zero_grad()
    with torch.no_grad():
        wanted = torch.stack([loss_fn(oracle.eval(), each) for each in data[me]]).mean()
        same(naught.forward_backward(model.eval(), loss_fn, data[me]), wanted, "the evaluation")
    weights = naught.full_state_dict(model)
    for name, wanted in (oracle.state_dict() if size == 1 else dict(oracle.named_parameters())).items():
        same(weights[name], wanted.detach(), name)
    naught.close(model)


def pipeline_trains_like_one_process(job, *arguments, backend="collective", **fields):
    fields = {"pipeline_parallel": 2, "transport": transport_of(backend)} | fields
    job.run(lambda _: train_beside_the_oracle(*arguments, **fields), backend=backend)
