"""Trains a tiny model under a framework, as a script that knows nothing of anyccl.

Usage, as two ranks: frameworks.py NAME FILE. Rank 0 saves its backend's name and its weights there.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

name, result = sys.argv[1], Path(sys.argv[2])
RANK, SCRATCH = int(os.environ["RANK"]), str(result.parent / "scratch")
torch.manual_seed(0)
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
)
START = {key: it.clone() for key, it in model.state_dict().items()}
DATA = [{"input_ids": it, "labels": it} for it in torch.randint(32, (16, 8))]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)


def trainer():
    from transformers import Trainer, TrainingArguments

    options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "save_strategy": "no"}
    arguments = TrainingArguments(SCRATCH, per_device_train_batch_size=2, max_steps=4, **options)
    Trainer(model, arguments, train_dataset=DATA).train()
    return model.state_dict()


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    net, optimizer, batches = accelerator.prepare(model, sgd(model), DataLoader(DATA, 2))
    for batch in batches:
        optimizer.zero_grad()
        accelerator.backward(net(**batch).loss)
        optimizer.step()
    return model.state_dict()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return sgd(self)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fitter = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    fitter.fit(Module(), DataLoader(DATA, 2))
    return model.state_dict()


def zero3():
    import deepspeed

    stage = {"stage": 3, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": stage}
    config["zero_allow_untested_optimizer"] = True
    engine, *_ = deepspeed.initialize(model=model, optimizer=sgd(model), config=config)
    for batch in DataLoader(DATA[RANK::2], 2):
        engine.backward(engine(**batch).loss)
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {key: it.detach().clone() for key, it in model.named_parameters()}


def tensor_parallel():
    model.save_pretrained(folder := f"{SCRATCH}{RANK}")
    net = LlamaForCausalLM.from_pretrained(folder, tp_plan="auto").train()
    optimizer = sgd(net)
    for batch in DataLoader(DATA, 4):
        optimizer.zero_grad()
        net(**batch).loss.backward()
        optimizer.step()
    return {key: getattr(it, "full_tensor", it.detach)() for key, it in net.named_parameters()}


weights = globals()[name]()
assert dist.get_world_size() == 2
assert not torch.equal(weights["model.norm.weight"], START["model.norm.weight"])
if RANK == 0:
    torch.save((str(dist.get_backend()), weights), result)
if dist.get_backend() != "anyccl":
    # Gloo may abort at exit, since the frameworks keep its group alive.
    dist.barrier()
    os._exit(0)
dist.destroy_process_group()
