"""A model whose checkpoints show how many steps trained them."""

import torch


class Descending(torch.nn.Linear):
    """Its weight is -n after n steps."""

    def __init__(self):
        super().__init__(1, 1, bias=False)
        torch.nn.init.zeros_(self.weight)

    def forward(self, _):
        return self.weight.sum()


def weights(folder):
    return {f.stem: torch.load(f)["model"]["weight"].item() for f in folder.glob("*.pth")}
