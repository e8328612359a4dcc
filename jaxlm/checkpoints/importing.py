"""Turns any model into a run folder at step 0."""

from pathlib import Path

from flax import nnx

from jaxlm.checkpoints.progress import Progress
from jaxlm.checkpoints.references import StoredModel
from jaxlm.checkpoints.run_folder import RunFolder, new_id
from jaxlm.checkpoints.store import CheckpointWriter
from jaxlm.config import Config, DataConfig
from jaxlm.files import atomic, require_vacant
from jaxlm.models.decoder import Decoder, Execution
from jaxlm.models.weights import weights_of


def import_model(model: StoredModel, ref: str, run_dir: Path) -> None:
    """Each tensor keeps its dtype, so that an export gives it back bit for bit."""
    require_vacant(run_dir)
    tensors = dict(model.read())
    trainable = weights_of(Decoder(model.config, Execution()), nnx.Param)
    params = {name: tensors.pop(name) for name in trainable}
    data = DataConfig(tokenizer=ref, seq_len=min(DataConfig.seq_len, model.config.max_position_embeddings))
    with atomic(run_dir.resolve()) as folder:
        run = RunFolder(folder)
        config = Config(name=run_dir.resolve().name, init_from=(ref,), model=model.config, data=data)
        run.write_config(config, new_id())
        run.write_generation_config(model.generation_config)
        if model.tokenizer is not None:
            run.write_tokenizer(model.tokenizer)
        with CheckpointWriter(run) as writer:
            writer.save(Progress(), {"params": params, "buffers": tensors})
