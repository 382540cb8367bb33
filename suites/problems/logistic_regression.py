from torch import Tensor, nn

from psgd_bench.suites.problem import Batch
from psgd_bench.suites.problems.classification import Classification
from psgd_bench.suites.problems.common import Amount, Size, in_stack


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if in_stack(self.weight):  # With few classes, small products run faster along the examples.
            return (self.weight @ input.flatten(1).T + self.bias.unsqueeze(1)).T
        return super().forward(input.flatten(1))


class LogisticRegression(Classification):
    """Multinomial logistic regression on digits, breast_cancer, mnist, fashion_mnist or a folder of images.

    Training adds l2·‖W‖²/2 to the loss.
    """

    _evaluation_batch = 5000

    def __init__(self, dataset: str = "digits", batch_size: Size = 64, l2: Amount = 0.0) -> None:
        super().__init__(dataset, batch_size)
        self.l2 = l2

    def model(self) -> nn.Module:
        return _Linear(self.data.train[0][0].numel(), self.data.classes)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        loss = super().loss(model, batch)
        return loss + self.l2 / 2 * next(model.parameters()).square().sum() if self.l2 else loss
