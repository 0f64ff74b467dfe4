"""Training as people do it, through transformers' `Trainer` and through Lightning."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbtune
from compiler.engine.background import background
from tests.pipelines.language_models import FAMILIES, VOCABULARY


def padded(rows):
    background.wait()  # A real step leaves the time for that.
    tokens = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}


def test_the_trainer_with_lora_padding_and_checkpoints_runs_one_graph(tmp_path, traces):
    from peft import LoraConfig, get_peft_model
    from transformers import Trainer, TrainingArguments

    model = get_peft_model(FAMILIES["llama"](), LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    twin, fast = copy.deepcopy(model), nbtune.compile(model, strict=True)
    data = [{"input_ids": torch.randint(1, VOCABULARY, (length,))} for length in torch.randint(5, 30, (256,)).tolist()]
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    options = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "gradient_accumulation_steps": 2}
    arguments = TrainingArguments(
        tmp_path, gradient_checkpointing=True, optim="sgd", learning_rate=0.1, **options, **quiet
    )
    losses = [Trainer(each, arguments, padded, data).train().training_loss for each in (fast, twin)]
    assert_close(*losses, rtol=1e-5, atol=0)
    assert_close(model.state_dict(), twin.state_dict(), rtol=1e-5, atol=1e-6)
    assert fast.report.calls["compiled"] >= 0.9 * 64 and not fast.report.fallbacks and len(traces) == 2


@pytest.mark.filterwarnings("ignore")
def test_lightning_gets_the_networks_that_a_step_calls_compiled():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Sequential(nn.Linear(8, 16), nn.GELU()), nn.Linear(16, 3)
            self.loss = nn.CrossEntropyLoss()

        def training_step(self, batch, index):
            self.log("loss", loss := self.loss(self.head(self.body(batch[0])), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model, batches = Task(), [(torch.randn(4, 8), torch.randint(3, (4,))) for _ in range(3)]
    twin, fast = copy.deepcopy(model), nbtune.compile(model, strict=True, executor="interpreter")
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    for each in (fast, twin):
        lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(
            each, torch.utils.data.DataLoader(batches, None)
        )
    assert_close(model.state_dict(), twin.state_dict())
    report = fast.report
    assert report.calls == {"compiled": 6, "eager": 0} and report.mode == "interpreter" and report.triton_kernels
    assert fast.body is model.body
