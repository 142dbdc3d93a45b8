"""Fine-tuning a Hugging Face model on too few examples: python tutorials/fine_tuning.py

The task needs no data set: tell from the first line of a docstring which library it comes from.
"""

import argparse
import ast
import importlib.util
import random
from pathlib import Path

import torch
from pytorch_lightning import LightningModule, Trainer, seed_everything
from torch.utils.data import DataLoader, StackDataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lfp_lightning.callbacks import diagnostics

LIBRARIES = ("matplotlib", "pandas", "scipy", "sympy")


def sentences(library: str, count: int) -> list[str]:
    """Distinct first lines of the docstrings in an installed library."""
    spec = importlib.util.find_spec(library)
    assert spec and spec.origin, f"{library} is not installed"
    files = sorted(file for file in Path(spec.origin).parent.rglob("*.py") if "tests" not in file.parts)
    random.Random(0).shuffle(files)
    found: set[str] = set()
    while len(found) < 2 * count and files:
        functions = (
            node for node in ast.walk(ast.parse(files.pop().read_bytes())) if isinstance(node, ast.FunctionDef)
        )
        found |= {text.splitlines()[0] for node in functions if len(text := ast.get_docstring(node) or "") > 30}
    return random.Random(0).sample(sorted(found), count)


class Classifier(LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(LIBRARIES)).train()
        # Only the top two layers and the head are trained, which a CPU can afford.
        self.model.base_model.embeddings.requires_grad_(False)
        self.model.base_model.encoder.layer[:-2].requires_grad_(False)

    def training_step(self, batch: dict[str, torch.Tensor], index: int) -> torch.Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: dict[str, torch.Tensor], index: int) -> None:
        output = self.model(**batch)
        self.log("val_loss", output.loss)
        self.log("val_accuracy", (output.logits.argmax(1) == batch["labels"]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-4)


def loader(model: str, texts: list[list[str]], *, shuffle: bool = False) -> DataLoader:
    """Batches of `texts[label]` for every label."""
    flat = [text for own in texts for text in own]
    tokens = AutoTokenizer.from_pretrained(model)(
        flat, padding=True, truncation=True, max_length=16, return_tensors="pt"
    )
    labels = torch.tensor([label for label, own in enumerate(texts) for _ in own])
    return DataLoader(StackDataset(**tokens, labels=labels), batch_size=16, shuffle=shuffle)


def train(name: str, training: list[list[str]], held_out: list[list[str]], arguments: argparse.Namespace) -> float:
    """The accuracy on held-out sentences."""
    seed_everything(0, verbose=False)
    trainer = Trainer(
        max_steps=arguments.steps,
        callbacks=diagnostics(),
        default_root_dir=arguments.folder / name,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        check_val_every_n_epoch=None,
        val_check_interval=arguments.steps // 5,
    )
    model = arguments.model
    trainer.fit(Classifier(model), loader(model, training, shuffle=True), loader(model, held_out))
    return float(trainer.callback_metrics["val_accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a BERT-like model")
    parser.add_argument("--examples", type=int, default=16, help="for each library, in the first run")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--folder", type=Path, default=Path("runs/fine-tuning"))
    arguments = parser.parse_args()

    few = arguments.examples
    texts = [sentences(library, 29 * few) for library in LIBRARIES]
    held_out = [own[: 4 * few] for own in texts]
    before = train("few", [own[-few:] for own in texts], held_out, arguments)
    after = train("many", [own[4 * few :] for own in texts], held_out, arguments)
    print(f"\nHeld-out accuracy: {before:.0%} from {few} examples of each library, {after:.0%} from {25 * few}.")


if __name__ == "__main__":
    main()
