"""TRL as the reference, on a CPU and in fp32."""

from jaxlm.convert.references import open_model
from tests import helpers


def arguments(folder):
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_dropout": True}
    return plain | {"output_dir": str(folder / "trl"), "report_to": "none"}


def assert_same_step(run, loss, model):
    """Asserts that the run's only step had this torch loss, and the gradients that it gives the torch model."""
    loss.backward()
    helpers.assert_close(helpers.logged(run, "train/loss")[1], loss.item())
    gradients = open_model(run).training().adamw.mu
    for name, parameter in model.named_parameters():
        helpers.assert_close(gradients[name.removeprefix("model.")], parameter.grad)
