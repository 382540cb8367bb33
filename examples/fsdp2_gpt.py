"""Trains a character-level GPT with psgd.Kron under FSDP2. Stop it at any time; the same command resumes it.

torchrun --standalone --nproc-per-node 2 examples/fsdp2_gpt.py TEXT.txt
"""

import argparse
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import psgd

CONTEXT, WIDTH, LAYERS, BATCH, LR = 32, 48, 2, 24, 0.01


class GPT(nn.Module):
    def __init__(self, alphabet: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(alphabet, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, alphabet)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each next character of (batch, CONTEXT + 1)."""
        x = self.tokens(windows[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(self.norm(x)).mT, windows[:, 1:])


def state_of(model: nn.Module, optimizer: psgd.Kron) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))


def saved_steps(folder: Path) -> list[int]:
    """A checkpoint is complete once it has its metadata."""
    return sorted(int(path.parent.name.removeprefix("step-")) for path in folder.glob("step-*/.metadata"))


def train(text: str, steps: int, folder: Path, save_every: int, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    alphabet = {character: index for index, character in enumerate(sorted(set(text)))}
    windows = torch.tensor([alphabet[character] for character in text]).unfold(0, CONTEXT + 1, 1)
    torch.manual_seed(0)
    model = GPT(len(alphabet)).to(device)
    for module in (*model.layers, model):
        fully_shard(module)
    optimizer = psgd.Kron(model, lr=LR)

    if done := max(saved_steps(folder), default=0):
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=folder / f"step-{done}")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    for step in range(done + 1, steps + 1):
        # The batch and the rate depend on the step alone, so they need no saving, and suit any number of ranks.
        starts = torch.randint(len(windows), (BATCH,), generator=torch.Generator().manual_seed(step))
        optimizer.param_groups[0]["lr"] = LR * min(step / 10, 1 - (step - 1) / steps)
        own = windows[starts.tensor_split(ranks)[rank]].to(device)
        loss = model(own) * (len(own) * ranks / BATCH)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % save_every == 0 or step == steps:
            dcp.save(state_of(model, optimizer), checkpoint_id=folder / f"step-{step}")
            dist.all_reduce(total := loss.detach())
            if rank == 0:
                print(f"step {step}: loss {total.item() / ranks:.6f}", flush=True)
                for old in saved_steps(folder)[:-2]:
                    shutil.rmtree(folder / f"step-{old}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("runs/fsdp2_gpt"), help="for the checkpoints")
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--meet", default="env://", help="torch's init_method")
    given = parser.parse_args()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, given.meet, world_size=int(os.environ["WORLD_SIZE"]), rank=int(os.environ["RANK"]))
    train(given.text.read_text("utf-8"), given.steps, given.out, given.save_every, device)
    dist.barrier()  # Else one of gloo's threads may still hold a tensor as Python exits, which aborts the process.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
