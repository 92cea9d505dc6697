import copy

import pytest
import torch
from detectron2.engine import HookBase, SimpleTrainer

from d2dist import Trainer
from d2dist.compat import TORCH

needs_amp_on_the_cpu = pytest.mark.skipif(TORCH < (2, 3), reason="Its GradScaler needs CUDA")
BATCHES = torch.randn(6, 4, 3, generator=torch.Generator().manual_seed(0))


class Model(torch.nn.Linear):
    def __init__(self, named=True):
        super().__init__(3, 2)
        self.named = named

    def forward(self, batch):
        output = super().forward(batch)
        self.dtype = output.dtype
        first, second = output.float().square().mean(0) / 100
        return {"loss_a": first, "loss_b": second} if self.named else first + second


def build(kind, model, **options):
    model = copy.deepcopy(model)
    return kind(model, BATCHES, torch.optim.SGD(model.parameters(), 1, momentum=0.9), **options)


def trained(kind, model, **options):
    trainer = build(kind, model, **options)
    trainer.train(0, len(BATCHES))
    return trainer


@pytest.mark.parametrize("named", [True, False])
def test_it_computes_logs_and_saves_what_stock_does(named):
    model = Model(named)
    ours, stock = trained(Trainer, model), trained(SimpleTrainer, model)
    assert torch.equal(ours.model.weight, stock.model.weight)
    assert not torch.equal(ours.model.weight, model.weight)
    assert ours.storage.histories().keys() == stock.storage.histories().keys()
    losses = [each.storage.history("total_loss").values() for each in (ours, stock)]
    assert losses[0] == losses[1]
    assert ours.state_dict().keys() == stock.state_dict().keys()


def test_gradients_that_a_forward_pass_leaves_are_dropped_as_in_stock():
    class Adversarial(Model):
        def forward(self, batch):
            super().forward(batch)["loss_a"].backward()
            return super().forward(batch)

    model = Adversarial()
    ours, stock = trained(Trainer, model), trained(SimpleTrainer, model)
    assert torch.equal(ours.model.weight, stock.model.weight)


def test_a_subclass_can_accumulate_gradients():
    class InHalves(Trainer):
        def compute_losses(self, batch):
            return {name: loss / 2 for name, loss in super().compute_losses(batch).items()}

        def backward(self, batch):
            first, second = (
                super().backward(batch[:2]),
                super().backward(batch[2:], accumulate=True),
            )
            return {name: first[name] + second[name] for name in first}

    model = Model()
    halves, plain = trained(InHalves, model), trained(Trainer, model)
    torch.testing.assert_close(halves.model.weight, plain.model.weight)


@pytest.mark.skipif(not hasattr(HookBase, "after_backward"), reason="detectron2 0.6 has none")
def test_after_backward_sees_the_gradients():
    class Freeze(HookBase):
        def after_backward(self):
            self.trainer.model.weight.grad.zero_()

    trainer = build(Trainer, model := Model())
    trainer.register_hooks([Freeze()])
    trainer.train(0, 2)
    assert torch.equal(trainer.model.weight, model.weight)


@needs_amp_on_the_cpu
def test_amp_runs_in_half_precision_and_unscales():
    model = Model()
    amp, plain = trained(Trainer, model, amp=True), trained(Trainer, model)
    assert (amp.model.dtype, plain.model.dtype) == (torch.float16, torch.float32)
    torch.testing.assert_close(amp.model.weight, plain.model.weight, rtol=0, atol=1e-3)


@needs_amp_on_the_cpu
def test_the_scale_is_stored_as_stock_stores_it_and_amp_can_be_switched():
    state = trained(Trainer, Model(), amp=True).state_dict()
    state["grad_scaler"]["scale"] = 8.0
    (resumed := build(Trainer, Model(), amp=True)).load_state_dict(state)
    assert resumed.grad_scaler.get_scale() == 8.0
    (plain := build(Trainer, Model())).load_state_dict(state)
    (fresh := build(Trainer, Model(), amp=True)).load_state_dict(plain.state_dict())
    assert (fresh.iter, fresh.grad_scaler.get_scale()) == (len(BATCHES), 2**16)


def test_bfloat16_needs_no_scaler():
    model = Model()
    amp, plain = (
        trained(Trainer, model, amp=True, precision=torch.bfloat16),
        trained(Trainer, model),
    )
    assert (amp.model.dtype, amp.state_dict().keys()) == (torch.bfloat16, plain.state_dict().keys())
    torch.testing.assert_close(amp.model.weight, plain.model.weight, rtol=0, atol=1e-2)


@needs_amp_on_the_cpu
def test_micro_batches_share_one_scale_and_an_overflow_in_any_skips_the_step():
    class Stacking(Model):
        def forward(self, batch):
            return super().forward(torch.stack(batch))

    def after(batches, **options):
        model = copy.deepcopy(initial)
        trainer = Trainer(model, batches, torch.optim.SGD(model.parameters(), 1), **options)
        trainer.grad_scaler.load_state_dict(trainer.grad_scaler.state_dict() | {"scale": 2.0**20})
        trainer.train(0, len(batches))
        return model.weight

    initial, batches = Stacking(), [list(batch) for batch in BATCHES]
    split = {"amp": True, "micro_batch_size": 2}
    torch.testing.assert_close(after(batches, **split), after(batches), rtol=0, atol=1e-3)
    assert torch.equal(after([[batches[0][0] * 1000, *batches[0][1:]]], **split), initial.weight)


def test_a_model_left_in_eval_mode_is_refused():
    trainer = build(Trainer, Model())
    trainer.model.eval()
    with pytest.raises(RuntimeError, match=r"model\.train\(\)"):
        trainer.train(0, 1)


def test_a_pass_that_does_not_fit_is_named_by_its_padded_shape(caplog):
    class Greedy(torch.nn.Linear):
        size_divisibility = 32

        def forward(self, batch):
            raise torch.cuda.OutOfMemoryError

    model, batch = Greedy(1, 1), [{"image": torch.zeros(3, *size)} for size in [(40, 9), (9, 70)]]
    with pytest.raises(torch.cuda.OutOfMemoryError):
        Trainer(model, [batch], torch.optim.SGD(model.parameters(), 1)).run_step()
    assert "A pass of 2 images, padded to 64 x 96, does not fit" in caplog.text
