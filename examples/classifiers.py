"""Several classifiers over one DistilBERT: one session, and an adapter with its own head for each.

python examples/classifiers.py FOLDER ["A sentence" ...]

The first run exports the model into FOLDER and trains the adapters there, which needs torch and
peft, and takes under a minute on a CPU. Later runs only classify.
"""

import argparse
import copy
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import arena

REPOSITORY = "distilbert/distilbert-base-uncased"
SENTENCES = {
    "I love this wonderful soup.": ("glad", "food", "statement"),
    "This bread is awful.": ("cross", "food", "statement"),
    "Isn't this cake delicious?": ("glad", "food", "question"),
    "Why is the pasta so bad?": ("cross", "food", "question"),
    "Our team played a great match.": ("glad", "sport", "statement"),
    "I hate losing at tennis.": ("cross", "sport", "statement"),
    "Wasn't that a beautiful goal?": ("glad", "sport", "question"),
    "Why is our coach so terrible?": ("cross", "sport", "question"),
}
TASKS = {"mood": ("cross", "glad"), "topic": ("food", "sport"), "form": ("statement", "question")}


def prepare(folder, tokenizer):
    """Export the base once, with an untrained head, and train an adapter for each task."""
    import peft
    import torch
    from transformers import AutoModelForSequenceClassification

    torch.manual_seed(0)
    base = AutoModelForSequenceClassification.from_pretrained(
        REPOSITORY, attn_implementation="eager"
    )
    batch = dict(
        tokenizer([*SENTENCES], padding=True, return_tensors="pt", return_token_type_ids=False)
    )
    for index, (task, labels) in enumerate(TASKS.items()):
        config = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["q_lin", "v_lin"])
        model = peft.get_peft_model(copy.deepcopy(base), config)
        wanted = torch.tensor([labels.index(answers[index]) for answers in SENTENCES.values()])
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
        for _ in range(12):
            model(**batch, labels=wanted).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(folder / task)
    torch.onnx.export(
        base,
        (),
        folder / "model.onnx",
        kwargs=batch,
        input_names=[*batch],
        dynamic_axes={name: {0: "batch", 1: "sequence"} for name in batch},
        dynamo=False,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "sentences", nargs="*", default=["Is this pizza not great?", "I hate golf."]
    )
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    if not (args.folder / "model.onnx").exists():
        prepare(args.folder, tokenizer)
    with arena.jit.Loader(args.folder / "store") as loader:
        folders = [args.folder / task for task in TASKS]
        variant = loader.compile(args.folder / "model.onnx", adapters=folders, bits=8)
    session = variant.session()
    adapters = {task: variant.adapter(args.folder / task) for task in TASKS}

    for sentence in args.sentences:
        feeds = dict(tokenizer([sentence], return_tensors="np", return_token_type_ids=False))
        answers = [
            labels[np.argmax(session.run(None, feeds, adapters[task])[0])]
            for task, labels in TASKS.items()
        ]
        print(sentence, "->", ", ".join(answers))


if __name__ == "__main__":
    main()
