"""Explain DistilBERT's sentiment with LIME and Anchors, as functions and as callbacks.

python examples/text.py ["A sentence." ...] [--masked-lm]
"""

import argparse
from functools import cache
from pathlib import Path

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

import lightning_xai as xai

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "The movie was not bad.",
    "The movie was not good.",
    "A slow start, but the ending is wonderful.",
]


def masked_lm(tokenizer):
    """Return a fill that draws hidden words from a language model, so that neighbours read like sentences."""
    model = AutoModelForMaskedLM.from_pretrained("distilbert/distilbert-base-uncased").eval()

    @cache
    @torch.no_grad()
    def guesses(text):
        ids = tokenizer(text, return_tensors="pt").input_ids
        return model(ids).logits[ids == tokenizer.mask_token_id].topk(50)

    def fill(words, kept, generator):
        best = guesses(
            " ".join(word if keep else tokenizer.mask_token for word, keep in zip(words, kept, strict=True))
        )
        chances = best.values.double().softmax(1).numpy()
        drawn = (generator.choice(ids, p=p) for ids, p in zip(best.indices.numpy(), chances, strict=True))
        return [
            word if keep else tokenizer.decode([next(drawn)]) for word, keep in zip(words, kept, strict=True)
        ]

    return fill


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument(
        "--masked-lm", action="store_true", help="replace hidden words, and do not delete them"
    )
    parser.add_argument("--log-dir", type=Path, default="runs/text")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(CLASSIFIER)
    model, sentences = AutoModelForSequenceClassification.from_pretrained(CLASSIFIER), arguments.sentences
    names = ["negative", "positive"]
    masker = xai.TextMasker(tokenizer, masked_lm(tokenizer) if arguments.masked_lm else "delete")

    weights = xai.functional.lime(model, sentences, masker, target=1, num_samples=500, class_names=names)
    anchors = xai.functional.anchors(model, sentences, masker, class_names=names)
    for row, (sentence, anchor) in enumerate(zip(sentences, anchors, strict=True)):
        print(f"\n{sentence}\n  LIME, towards positive: {weights.top(row, 3)}\n  {anchor}")
    arguments.log_dir.mkdir(parents=True, exist_ok=True)
    page = '<meta charset="utf-8">' + "".join(one._repr_html_() for one in (weights, *anchors))
    (arguments.log_dir / "text.html").write_text(page, "utf-8")

    # The same on token ids, as in a Trainer. The sentences have no labels, so the predictions stand in.
    batch = {**tokenizer(sentences, padding=True, return_tensors="pt"), "labels": weights.logits.argmax(1)}
    callbacks = [
        xai.Recorder(class_names=names, masker=masker),
        xai.LIME(num_samples=500),
        xai.Anchors(),
        xai.Saliency(),
    ]
    xai.evaluate(
        model, [batch], callbacks, logger=TensorBoardLogger(arguments.log_dir, "", default_hp_metric=False)
    )
    print(f"\nOpen {arguments.log_dir / 'text.html'}, or:  tensorboard --logdir {arguments.log_dir}")
