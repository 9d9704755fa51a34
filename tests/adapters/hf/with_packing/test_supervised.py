import numpy as np
import pytest
import torch
import transformers

import turnpack
from tests.adapters.hf.with_packing.support import LATEST, make, one_step, weighted
from tests.adapters.samples import llama, loss_one_by_one, many
from tests.support.architectures import assert_same, outcome, tiny
from tests.support.trees import forest
from turnpack import Example
from turnpack.fields import Preference
from turnpack_adapters.hf import with_packing


@pytest.mark.parametrize(
    ("base", "kind", "rows", "accumulation"),
    [("Trainer", "llama", 3, 8), ("SFTTrainer", "llama", 2, 12), ("Trainer", "bloom", 16, 1)],
)
def test_a_step_has_the_weighted_mean_of_each_example_alone(base, tmp_path, kind, rows, accumulation):
    model = tiny(kind, num_hidden_layers=2)
    expected = outcome(model, loss_one_by_one(model, weighted()))
    sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulation}
    assert_same(one_step(make(base, tmp_path, model, num_train_epochs=1, **sizes)), expected, 1e-3)


def test_lora_trains_its_adapters(tmp_path):
    peft = pytest.importorskip("peft") if LATEST else pytest.skip("the installed peft needs a later transformers")
    more = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
    trainer = make("SFTTrainer", tmp_path, more=more, max_steps=1, per_device_train_batch_size=16)
    expected = outcome(trainer.model, loss_one_by_one(trainer.model, weighted()))
    assert_same(one_step(trainer), expected, 1e-3)


@pytest.mark.parametrize(("base", "rows"), [("Trainer", 1), ("Trainer", 64), ("SFTTrainer", 3)])
def test_the_eval_loss_is_the_weighted_mean_of_the_whole_set(base, tmp_path, rows):
    first, second, model = weighted(11, 1), list(weighted(5, 2)), llama()
    trainer = make(base, tmp_path, model, held_out=first, per_device_eval_batch_size=rows, dataloader_drop_last=True)
    expected = [pytest.approx(loss_one_by_one(model, some).item(), rel=1e-5) for some in (first, second)]
    both = trainer.evaluate({"a": first, "b": second})
    assert [both["eval_a_loss"], both["eval_b_loss"]] == expected
    assert [trainer.evaluate()["eval_loss"], trainer.predict(second).metrics["test_loss"]] == expected


def test_metrics_see_each_trained_token_once(tmp_path):
    more = {
        "compute_metrics": lambda seen: {"trained": (seen.label_ids != -100).sum(), "ids": seen.predictions.shape[-1]}
    }
    metrics = make("Trainer", tmp_path, held_out=weighted(), more=more, per_device_eval_batch_size=4).evaluate()
    assert (metrics["eval_trained"], metrics["eval_ids"]) == (weighted().report.trained_tokens, 64)


@pytest.mark.parametrize(
    ("kind", "options"), [("llama", {"label_smoothing_factor": 0.2}), ("llama", {"loss_type": "dft"}), ("mixtral", {})]
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_options_of_the_loss_mean_what_they_do_in_sft_trainer(tmp_path, kind, options):
    import datasets

    (example,), own = many(1), {"num_hidden_layers": 1} | ({"router_aux_loss_coef": 0.5} if kind == "mixtral" else {})
    ours = make(
        "SFTTrainer",
        tmp_path,
        tiny(kind, **own),
        [example],
        seq_len=len(example),
        max_steps=1,
        per_device_train_batch_size=1,
        **options,
    )
    row = {"input_ids": example.tokens.tolist(), "labels": np.where(example.weights, example.tokens, -100).tolist()}
    ours.args.pad_to_multiple_of = None
    theirs = type(ours).__bases__[1](
        tiny(kind, **own), ours.args, None, datasets.Dataset.from_list([row]), None, ours.processing_class
    )
    assert_same(one_step(ours), one_step(theirs), 1e-3)
    own_logs, their_logs = (trainer.state.log_history[0] for trainer in (ours, theirs))
    assert own_logs == pytest.approx(their_logs, rel=1e-3)


def test_a_loss_function_of_the_users_is_divided_by_the_steps_tokens(tmp_path):
    def doubled(outputs, labels, num_items_in_batch):
        logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return 2 * torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch

    model, options = llama(), {"more": {"compute_loss_func": doubled}, "max_steps": 1, "gradient_accumulation_steps": 2}
    expected = outcome(model, 2 * loss_one_by_one(model, many()))
    assert_same(one_step(make("Trainer", tmp_path, model, many(), **options)), expected, 1e-3)
    with pytest.raises(ValueError, match="compute_loss_func knows only 0 and 1"):
        make("Trainer", tmp_path, **options).train()


def test_a_loss_function_that_takes_the_mean_itself_is_refused(tmp_path):
    def mean(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    with pytest.raises(ValueError, match="divide its summed loss by num_items_in_batch"):
        make("Trainer", tmp_path, train=many(), more={"compute_loss_func": mean}).train()


def test_sft_trainers_defaults_and_its_own_ways_to_mask_and_pack_do_no_harm(tmp_path):
    options = {"assistant_only_loss": True, "packing": True, "max_length": 4, "bf16": True, "eval_strategy": "steps"}
    expected = loss_one_by_one(llama(layers=1), weighted()).item()
    trainer = make("SFTTrainer", tmp_path, held_out=weighted(), max_steps=1, per_device_train_batch_size=16, **options)
    assert trainer.train().training_loss == pytest.approx(expected, rel=0.01)


def test_an_example_that_the_model_cannot_take_is_refused_before_the_first_step(tmp_path):
    trainer = make(
        "Trainer", tmp_path, tiny("gpt2", num_hidden_layers=1), held_out=[Example([5] * 97, [1] * 97)], seq_len=128
    )
    with pytest.raises(ValueError, match="max_len=96"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_what_would_be_ignored_is_refused(tmp_path):
    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs): ...

    with pytest.raises(TypeError, match="compute_loss of its own"):
        with_packing(OwnLoss)
    with pytest.raises(ValueError, match="data_collator would be ignored"):
        make("Trainer", tmp_path, more={"data_collator": list})
    with pytest.raises(TypeError, match=r"turnpack\.prepare"):
        make("Trainer", tmp_path, train=turnpack.source([{"text": "Cod."}]))


def test_a_subclass_that_passes_its_arguments_on_keeps_its_own(tmp_path):
    class Mine(transformers.Trainer):
        def __init__(self, *args, colour, **kwargs):
            super().__init__(*args, **kwargs)
            self.colour = colour

    args = transformers.TrainingArguments(str(tmp_path), max_steps=1, use_cpu=True, report_to=[])
    trainer = with_packing(Mine)(llama(layers=1), args, None, weighted(), seq_len=16, colour="red")
    assert (trainer.colour, trainer.train().global_step) == ("red", 1)


def test_the_logs_have_each_sources_loss_and_the_entropy_accuracy_and_tokens_of_the_whole_step(base, tmp_path):
    model, parts = llama(), {"a": weighted(9), "b": weighted(14, 1)}
    mixture = turnpack.mix(parts)
    logits = [model(torch.tensor(e.tokens).long()[None]).logits[0, :-1][e.weights[1:] > 0] for e in mixture]
    odds = torch.distributions.Categorical(logits=torch.cat(logits))
    targets = np.concatenate([example.tokens[example.weights > 0] for example in mixture])
    expected = {f"loss/{name}": loss_one_by_one(model, part).item() for name, part in parts.items()}
    expected["entropy"] = odds.entropy().mean().item()
    expected["mean_token_accuracy"] = (odds.logits.argmax(-1).numpy() == targets).mean()

    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 8, "num_train_epochs": 1}
    trainer = make(base, tmp_path, model, mixture, mixture, include_num_input_tokens_seen="non_padding", **sizes)
    evaluated = trainer.evaluate()
    trainer.train()
    logs = trainer.state.log_history[0]
    assert {name: logs[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert {name: evaluated[f"eval_{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert logs["num_tokens"] == logs["num_input_tokens_seen"] == mixture.lengths.sum()


def test_preference_groups_are_refused_where_the_rejected_answer_would_be_trained(tmp_path):
    labelled = [Example([1, 2], [0, 1], preference=Preference(False))]
    with pytest.raises(ValueError, match="with_packing would train on the rejected"):
        make("Trainer", tmp_path, train=labelled)


ROLLOUTS = [Example(e.tokens, e.weights, extras={"advantage": i % 3 - 1.0, "task": i}) for i, e in enumerate(many(7))]


def test_extras_that_the_loss_would_pass_over_are_refused_until_they_are_ignored(tmp_path):
    with pytest.raises(ValueError, match=r"'advantage', which with_packing does not use.*\['task', 'advantage'\]"):
        make("Trainer", tmp_path, train=ROLLOUTS, more={"ignore": ["task"]})
    model = llama()
    expected = outcome(model, loss_one_by_one(model, ROLLOUTS))
    trainer = make("Trainer", tmp_path, model, ROLLOUTS, more={"ignore": ["task", "advantage"]}, max_steps=1)
    assert_same(one_step(trainer), expected, 1e-3)


def test_a_loss_of_the_users_gets_the_extras_and_must_take_them(tmp_path):
    class Logging(with_packing(transformers.Trainer)):
        def compute_loss(self, *args, **options):
            return super().compute_loss(*args, **options)

    class Reinforce(with_packing(transformers.Trainer)):
        def compute_loss(self, model, inputs, **options):
            inputs["loss_weights"] = inputs["loss_weights"] * inputs.pop("extras")["advantage"]
            return super().compute_loss(model, inputs, **options)

    model, args = tiny("bloom", num_hidden_layers=1), make("Trainer", tmp_path, max_steps=1).args
    with pytest.raises(ValueError, match="'advantage', 'task', which the loss of with_packing does not use"):
        Logging(model, args, train_dataset=ROLLOUTS, seq_len=16).train()
    total = sum(loss_one_by_one(model, [e]) * e.weights.sum() * e.extras["advantage"].item() for e in ROLLOUTS)
    expected = outcome(model, total / sum(e.weights.sum() for e in ROLLOUTS))
    assert_same(one_step(Reinforce(model, args, train_dataset=ROLLOUTS, seq_len=16)), expected, 1e-3)


SOME = [Example(e.tokens, e.weights * (0.5, 1, 2)[i % 3]) for i, e in enumerate(forest(3, 30))]
SHARED = {"more": {"share_prefixes": True}, "seq_len": 128}


def test_training_and_evaluation_are_those_of_each_example_alone_in_fewer_rows(tmp_path):
    model = tiny("mistral", num_hidden_layers=2)
    expected = outcome(model, loss_one_by_one(model, SOME))
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 8, "num_train_epochs": 1}
    trainer = make("Trainer", tmp_path, model, SOME, SOME, **SHARED, **sizes)
    flat = make("Trainer", tmp_path, model, SOME, seq_len=128)
    assert len(trainer.get_train_dataloader().dataset) < len(flat.get_train_dataloader().dataset)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected[0].item(), rel=1e-5)
    assert_same(one_step(trainer), expected, 1e-3)


def test_a_model_that_obeys_no_mask_is_refused_before_the_first_step(tmp_path):
    trainer = make("Trainer", tmp_path, tiny("bloom", num_hidden_layers=1), SOME, **SHARED)
    with pytest.raises(ValueError, match="Shared prefixes cannot be exact on this BloomForCausalLM"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_checkpoint_does_not_resume_without_the_option(tmp_path):
    make("Trainer", tmp_path, train=SOME, max_steps=1, save_strategy="steps", save_steps=1, **SHARED).train()
    with pytest.raises(ValueError, match="share_prefixes was True and is now False"):
        make("Trainer", tmp_path, train=SOME, seq_len=128, max_steps=2).train(resume_from_checkpoint=True)
