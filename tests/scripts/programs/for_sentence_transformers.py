"""A script for sentence-transformers' trainer."""

import sys

import datasets
import transformers
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss

(args,) = transformers.HfArgumentParser(SentenceTransformerTrainingArguments).parse_args_into_dataclasses(sys.argv[2:])
model = SentenceTransformer(sys.argv[1])
words = ["the cat sat", "a dog ran", "the mat", "a cat ran"]
pairs = [{"a": a, "b": b, "score": float(a == b)} for a in words for b in words]
trainer = SentenceTransformerTrainer(model, args, datasets.Dataset.from_list(pairs), loss=CosineSimilarityLoss(model))
trainer.train()
trainer.save_model()
