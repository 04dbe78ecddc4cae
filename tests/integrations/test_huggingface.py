import math

import pytest
import torch
import transformers

import dashtrain
from dashtrain.integrations.huggingface import DashtrainCallback
from tests.helpers import EVERY_STEP, SlowData, assert_waits_for_data, logged, one, rows
from tests.reference import assert_statistics

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def trainer(folder, *callbacks, kind=transformers.Trainer, **options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=30, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(30, (32, 8))]
    usual = {"max_steps": 8, "per_device_train_batch_size": 4, "learning_rate": 0.01, "save_strategy": "no"}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, **usual | quiet | options)
    model = transformers.GPT2LMHeadModel(config)
    return kind(model, arguments, train_dataset=data, eval_dataset=data[:8], callbacks=list(callbacks))


def history(job, name):
    return {entry["step"] - 1: entry[name] for entry in job.state.log_history if name in entry}


def test_each_step_has_what_the_trainer_logs_when_it_logs_every_step(tmp_path):
    options = {
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.1,
        "eval_strategy": "steps",
        "eval_steps": 4,
    }
    plain = trainer(tmp_path, logging_steps=1, **options)
    plain.train()
    callback = DashtrainCallback(stats=EVERY_STEP)
    job = trainer(tmp_path, callback, run_name="tiny", hub_token="hf_secret", **options)
    job.train()
    assert all(map(torch.equal, plain.model.parameters(), job.model.parameters()))

    session, reader = callback.session, dashtrain.read()
    for name, count in (("loss", 8), ("grad_norm", 8), ("eval_loss", 2)):
        assert len(history(plain, name)) == count
        assert logged(session, name) == pytest.approx(history(plain, name), rel=1e-4)
    rates = {row["step"]: row["value"] for row in rows(reader.learning_rates("tiny"))}
    assert rates == pytest.approx(history(plain, "learning_rate"))
    tensors = reader.tensors("tiny")
    gradients = rows(tensors, step=7, kind="gradients")
    squares = [(row["count"] - 1) * row["stdev"] ** 2 + row["count"] * row["mean"] ** 2 for row in gradients]
    assert math.sqrt(sum(squares)) == pytest.approx(0.1, rel=1e-4)
    assert one(tensors, step=7, kind="activations", name="lm_head")["count"] == 2 * 4 * 8 * 30
    assert_statistics(
        one(tensors, step=7, kind="parameters", name="transformer.wte.weight"), job.model.lm_head.weight
    )
    config = reader.info("tiny").config
    assert (config["learning_rate"], config["model"]["n_embd"]) == (0.01, 8)
    assert "hf_secret" not in str(config)
    assert reader.sessions()["status"].tolist() == ["finished"]


def test_a_nan_loss_shows_although_the_trainers_log_hides_it(tmp_path):
    class Unlucky(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + (math.nan if self.state.global_step == 5 else 0)

    callback = DashtrainCallback()
    job = trainer(tmp_path, callback, kind=Unlucky, logging_steps=2)
    job.train()
    assert all(map(math.isfinite, history(job, "loss").values()))
    assert [step for step, loss in logged(callback.session).items() if math.isnan(loss)] == [5]


def test_a_checkpoint_resumes_its_session_and_a_later_evaluation_joins_it(tmp_path):
    first, second = DashtrainCallback(), DashtrainCallback()
    trainer(tmp_path, first, save_strategy="steps", save_steps=4).train()
    before = logged(first.session)
    job = trainer(tmp_path, second, restore_callback_states_from_checkpoint=True)
    job.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert second.session.id == first.session.id
    assert list(logged(second.session, attempt=1)) == [4, 5, 6, 7]
    assert logged(second.session) == pytest.approx(before)
    score = job.evaluate()["eval_loss"]
    assert logged(second.session, "eval_loss") == {7: score}
    assert one(dashtrain.read().sessions())["status"] == "finished"


def test_without_the_trainers_loop_its_log_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr("dashtrain.integrations.huggingface._loop_variables", dict)
    callback = DashtrainCallback()
    job = trainer(tmp_path, callback, logging_steps=4)
    job.train()
    assert list(logged(callback.session)) == [3, 7]
    assert logged(callback.session) == history(job, "loss")


def test_the_wait_for_data_is_timed(tmp_path):
    job = trainer(tmp_path, callback := DashtrainCallback(), max_steps=4, gradient_accumulation_steps=2)
    job.train_dataset = SlowData(job.train_dataset * 2)
    job.train()
    assert_waits_for_data(callback.session, 0.08)
