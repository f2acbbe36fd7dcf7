"""A script for transformers' Trainer. It also loads a teacher, which it runs but never hands to the Trainer."""

import os
import sys

import torch
import transformers

(args,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses(sys.argv[2:])
model, teacher = (transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]) for _ in range(2))
if os.environ.get("RANK", "0") == "0":
    print("weights:", type(model.lm_head.weight).__name__)
ids = torch.randint(3, 30, (16, 6), generator=torch.Generator().manual_seed(0))
with torch.inference_mode():
    labels = teacher(ids).logits.argmax(-1).tolist()
data = [{"input_ids": row, "labels": answer} for row, answer in zip(ids.tolist(), labels, strict=True)]
trainer = transformers.Trainer(model, args, train_dataset=data)
trainer.train()
trainer.save_model()
