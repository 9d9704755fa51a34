import pytest
import transformers

from tests.adapters.samples import llama, loss_one_by_one, many
from turnpack_adapters.hf import PackedRows, collate_rows


def test_the_trainer_with_its_default_arguments_trains_on_every_example_once(tmp_path):
    model, some = llama(), many(20)
    expected, rows = loss_one_by_one(model, some).item(), PackedRows(some, seq_len=32)
    assert 1 < len(rows) <= 8  # one step at the default batch size
    arguments = transformers.TrainingArguments(tmp_path, num_train_epochs=1)
    trainer = transformers.Trainer(model, arguments, collate_rows, train_dataset=rows, eval_dataset=rows)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-4)
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-4)


def test_the_trainers_gradient_accumulation_counts_tokens_not_micro_batches(tmp_path):
    model, some = llama(), many(20)
    expected, rows = loss_one_by_one(model, some).item(), PackedRows(some, seq_len=32)
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(rows), "dataloader_num_workers": 1}
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(tmp_path, max_steps=1, **sizes), collate_rows, rows
    )
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-4)
