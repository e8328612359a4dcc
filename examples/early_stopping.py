"""Stops once the validation loss has not improved for a while, and exports the best checkpoint."""

import sys

import jaxlm

EVERY = 20
PATIENCE = 2  # validations without a new best loss


def stop_when_stale(run):
    losses = run.history("val/holdout/loss")  # by step, including the steps before a resume
    best_step = min(losses, key=losses.get)
    stale = (run.step - best_step) // EVERY
    run.log({"stale_validations": stale})
    if stale >= PATIENCE:
        run.stop()


if __name__ == "__main__":
    config = sys.argv[1] if len(sys.argv) > 1 else "tiny"
    settings = {"run_dir": "runs/early_stopping", "train.steps": 1000, "validation.every": EVERY}
    run = jaxlm.train(config, settings, callbacks=[jaxlm.every(EVERY, stop_when_stale)])
    print(jaxlm.export(run, "exports/early_stopping", step="best"))
