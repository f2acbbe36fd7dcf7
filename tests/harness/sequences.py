"""Models and batches for the tests of sequence parallelism."""

import torch
import transformers

from harness import on_device
from harness.models import VOCABULARY

LENGTH = 21
SIZES = {
    **{"vocab_size": VOCABULARY, "num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 12, "head_dim": 4},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 30, "bos_token_id": 0, "eos_token_id": 0},
    "initializer_range": 0.2,  # so that attention matters
}


def family(name, attn_implementation=None, **overrides):
    config = transformers.AutoConfig.for_model(name, **SIZES | overrides)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]  # imported here, so before the ranks fork
    return lambda: kind._from_config(config, attn_implementation=attn_implementation)


def tokens(generator, length=LENGTH):
    return on_device(torch.randint(VOCABULARY - 1, (2, length), generator=generator))


def with_labels(model, generator, *_):
    ids = tokens(generator)
    return model(input_ids=ids, labels=ids).loss


def padded(model, generator, *_):
    """One row is padded on the left and one on the right. The last padding on the left predicts a token."""
    ids = tokens(generator)
    mask = torch.ones_like(ids)
    mask[0, :3] = mask[1, -5:] = 0
    return model(input_ids=ids, attention_mask=mask, labels=ids.masked_fill((mask == 0) | (ids < 4), -100)).loss


def packed(model, generator, *_):
    ids = tokens(generator)
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in ([5, 1, 9, 6], [13, 8])])
    positions = on_device(positions)
    return model(
        input_ids=ids, position_ids=positions, labels=ids.masked_fill(positions == 0, -100), use_cache=False
    ).loss
