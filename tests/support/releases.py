"""Where the oldest frameworks that gradpatch supports behave unlike the newest, with or without gradpatch."""

from importlib.metadata import PackageNotFoundError, version


def _is_release(package, release):
    try:
        return f"{version(package)}.".startswith(f"{release}.")
    except PackageNotFoundError:
        return False


# Later releases leave a model unwrapped for good once it has been prepared for evaluation.
ACCELERATE_PREPARES_AGAIN = _is_release("accelerate", "1.0")
# Its ModelPruning rewinds the masked copy of a weight, which the next forward overwrites.
PRUNING_NEVER_REWINDS = _is_release("lightning", "2.2")
# Its Trainer neither divides the loss under accumulation nor gives the model the step's number of labels.
TRAINER_SUMS_BATCHES = _is_release("transformers", "4.47.0")


def mean_over_batches(trainer, loss):
    """The loss to return from `compute_loss`, so that a step takes the mean of its batches on every release."""
    steps = trainer.args.gradient_accumulation_steps
    return loss / steps if TRAINER_SUMS_BATCHES and steps > 1 else loss
