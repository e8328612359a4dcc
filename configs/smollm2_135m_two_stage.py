"""Pre-trains SmolLM2-135M for 5,000 steps with a sample every 500, then for 50 more with a sample every 5."""

from jaxlm.config import Config, Stage, load_config, updated


def config() -> Config:
    stages = [Stage(steps=5000), Stage(steps=50, settings={"sample.every": 5, "log.every": 5})]
    settings = {"name": "smollm2_135m_two_stage", "schedule.warmup": 0.05, "optimizer.weight_decay": 0.43}
    return updated(load_config("smollm2_135m"), settings | {"stages": stages})
