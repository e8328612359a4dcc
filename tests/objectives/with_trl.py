"""TRL as the reference, on a CPU and in fp32."""

import jax

from jaxlm.convert.references import open_model
from jaxlm.models.weights import weights_of
from tests import helpers


def arguments(folder):
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_dropout": True}
    return plain | {"output_dir": str(folder / "trl"), "report_to": "none"}


def assert_same_step(run, loss, model):
    """Asserts that the run's only step had this torch loss, and the gradients that it gives the torch model."""
    gradients = open_model(run).read_training_state().adamw.mu
    assert_same_gradients(helpers.logged(run, "train/loss")[1], gradients, loss, model)


def differentiate(objective, model, batch, **frozen_models):
    """Returns an objective's mean loss, and its gradients by name. This compiles sooner than a training step."""

    def mean_loss(model, frozen_models):
        sums = objective(model, batch, **frozen_models)
        return sums.loss / sums.count

    loss, gradients = jax.jit(jax.value_and_grad(mean_loss))(model, frozen_models)
    return loss, weights_of(gradients)


def assert_same_gradients(loss, gradients, torch_loss, torch_model):
    torch_loss.backward()
    helpers.assert_close(loss, torch_loss.item())
    for name, parameter in torch_model.named_parameters():
        helpers.assert_close(gradients[name.removeprefix("model.")], parameter.grad)
