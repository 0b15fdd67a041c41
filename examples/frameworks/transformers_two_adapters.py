"""Fine-tune distilgpt2 with two LoRA adapters, chosen per batch, under reentrant checkpointing.

    pip install ".[transformers]" peft
    torchrun --nproc-per-node 2 examples/frameworks/transformers_two_adapters.py

With --stock it leaves gradpatch out, and DDP fails.
"""

import argparse
import tempfile

import torch
from gradpatch.integrations.transformers import GradPatchCallback
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

PRETRAINED = "distilbert/distilgpt2"
TEXTS = {
    "weather": "Forecast: light rain at noon, then clear skies.",
    "recipes": "Method: whisk two eggs, then fold in flour.",
}


class AdapterTrainer(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        self.model.set_adapter(inputs.pop("adapter"))
        return super().compute_loss(model, inputs, **kwargs)


def build_model():
    lora = {"r": 8, "lora_alpha": 32, "target_modules": ["c_attn"], "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(PRETRAINED), LoraConfig(**lora), "weather")
    model.add_adapter("recipes", LoraConfig(**lora))
    # PEFT leaves an added adapter frozen, and the Trainer would leave it out of the optimizer.
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    model.enable_input_require_grads()  # Reentrant checkpointing needs it, and older transformers leave it to us.
    return model


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--stock", action="store_true", help="leave gradpatch out")
    arguments = parser.parse_args()

    set_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(PRETRAINED), build_model()
    tokens = {adapter: tokenizer(text, return_tensors="pt").input_ids for adapter, text in TEXTS.items()}

    def collate(adapters):
        return {"adapter": adapters[0], "input_ids": tokens[adapters[0]], "labels": tokens[adapters[0]]}

    @torch.no_grad()
    def loss_of(adapter):
        return model.eval()(tokens[adapter], labels=tokens[adapter], adapter_names=[adapter]).loss.item()

    before = {adapter: loss_of(adapter) for adapter in TEXTS}
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            output_dir=folder,
            use_cpu=True,
            ddp_backend="gloo",
            max_steps=arguments.steps,
            per_device_train_batch_size=1,
            learning_rate=3e-3,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": True},
            remove_unused_columns=False,
            save_strategy="no",
            report_to=[],
        )
        callbacks = [] if arguments.stock else [GradPatchCallback()]
        trainer = AdapterTrainer(model, settings, collate, list(TEXTS) * 8, callbacks=callbacks)
        trainer.train()

    if trainer.is_world_process_zero():
        for adapter in TEXTS:
            print(f"{adapter}: loss {before[adapter]:.2f} before, {loss_of(adapter):.2f} after")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
