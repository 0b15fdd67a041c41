"""Keeps a batch weight from correcting what the transformers Trainer already corrects, with or without a callback."""

import inspect
import sys
import traceback


def weight_under_trainer(weight: float) -> float | None:
    """The weight that does what this one asks for, or None if the pass needs none.

    The Trainer may divide the loss by the labels of a whole step: those of all ranks, or else those of this rank.
    """
    if (trainer_class := getattr(sys.modules.get("transformers.trainer"), "Trainer", None)) is None:
        return weight
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if (
            "num_items_in_batch" not in frame.f_code.co_varnames
            or frame.f_globals.get("__name__") != trainer_class.__module__
        ):
            continue
        trainer, items = frame.f_locals.get("self"), frame.f_locals.get("num_items_in_batch")
        if trainer is None or items is None or getattr(trainer, "loss_is_scaled_for_ga", None) is False:
            return weight
        if not (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None):
            return weight
        return None if trainer.args.average_tokens_across_devices or trainer.args.world_size == 1 else float(items)
    return weight
