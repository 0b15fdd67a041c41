"""An Accelerate loop in which a batch may lack its audio, or its labels.

torchrun --nproc-per-node 2 examples/frameworks/accelerate_two_modalities.py
"""

import torch
from accelerate import Accelerator
from gradpatch.integrations.accelerate import GradPatchPlugin
from torch import nn


class TextAndAudio(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.audio = nn.Linear(8, 1), nn.Linear(8, 1)

    def forward(self, text, audio):
        return self.text(text) if audio is None else self.text(text) + self.audio(audio)


def make_batch(device):
    text, audio = torch.randn(2, 32, 8, device=device)
    has_audio, has_labels = (torch.rand(2) < torch.tensor([0.5, 0.8])).tolist()
    labels = (text - audio * has_audio).sum(1, keepdim=True)
    return text, audio if has_audio else None, labels if has_labels else None


def main():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    GradPatchPlugin().attach(accelerator)

    torch.manual_seed(accelerator.process_index)
    model = TextAndAudio()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.2))
    for _ in range(100):
        text, audio, labels = make_batch(accelerator.device)
        with accelerator.accumulate(model):
            loss = None if labels is None else nn.functional.mse_loss(model(text, audio), labels)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()

    audio_weights = accelerator.unwrap_model(model).audio.weight
    accelerator.print(f"{type(model).__name__} learned an audio weight of {audio_weights.mean():.2f}; the truth is -1")
    accelerator.end_training()


if __name__ == "__main__":
    main()
