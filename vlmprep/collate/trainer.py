"""Defines a `transformers.Trainer` that uses a batch's `loss_weights` and `source_ids`, which the plain one ignores."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers

from vlmprep.collate.collator import Collator
from vlmprep.errors import UsageError
from vlmprep.records import MASKED

_NOT_FOR_THE_MODEL = ("labels", "loss_weights", "source_ids", "skip_logits")


class WeightedTrainer(transformers.Trainer):
    """A `Trainer` whose loss is sum(weight * cross-entropy) / sum(weight), over all ranks and accumulation steps.

    Without `loss_weights`, each supervised token weighs 1. With `source_ids`, it also logs that mean for each source,
    as `loss/NAME` and `eval_loss/NAME`. It takes the arguments of `Trainer`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.compute_loss_func is not None:
            raise UsageError("WeightedTrainer computes the loss itself. Leave out compute_loss_func.")
        self.model_accepts_loss_kwargs = True  # So `Trainer` does not divide the loss by the accumulation steps again.
        collator = self.data_collator if isinstance(self.data_collator, Collator) else None
        if collator and {"preference", "kto"} & set(collator._kinds):
            raise UsageError("This loss would learn the dataset's bad answers too. Use a preference or KTO loss.")
        self._sources = collator.sources if collator else []
        self._training_sums = self._new_sums()
        self._evaluation_sums = self._new_sums()

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        """Return the batches of one optimizer step, and the mean over the ranks of their total weight.

        The ranks' gradients are averaged, so to divide by this mean is to divide their sum by the total weight.
        """
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        total = torch.tensor([sum(float(_weights(batch).sum()) for batch in batches)], device=device)
        return batches, self.accelerator.gather(total).mean()

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        outputs = model(**{key: value for key, value in inputs.items() if key not in _NOT_FOR_THE_MODEL})
        logits = outputs.logits[:, :-1]  # Each token is predicted at the one before it.
        labels, weights = inputs["labels"][:, 1:].to(logits.device), _weights(inputs).to(logits.device)
        supervised = labels != MASKED
        weights = weights[supervised]
        losses = weights * torch.nn.functional.cross_entropy(
            logits[supervised].float(),
            labels[supervised],
            reduction="none",
            label_smoothing=self.args.label_smoothing_factor,
        )
        self._record(model.training, inputs.get("source_ids"), supervised, torch.stack([losses.detach(), weights]))
        total = num_items_in_batch if model.training and num_items_in_batch is not None else weights.sum()
        loss = losses.sum() / total.to(logits.device).clamp(min=torch.finfo().tiny)
        if model.training and (balance := outputs.get("aux_loss")) is not None:  # A mixture of experts' own loss.
            factor = self.model.config.get_text_config().router_aux_loss_coef
            loss = loss + factor * balance.mean().to(loss.device) / self.current_gradient_accumulation_steps
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs |= self._take_means(self._training_sums, "loss") | {"loss": logs["loss"]}
        super().log(logs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """Replace the mean of the batches' losses with the weighted mean over all their tokens."""
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        output.metrics.update(self._take_means(self._evaluation_sums, f"{metric_key_prefix}_loss"))
        return output

    def _new_sums(self) -> torch.Tensor:
        """Return room for the weighted loss and the weight of each source. The last column is for all together."""
        return torch.zeros(2, len(self._sources) + 1, device=self.args.device)

    def _record(self, training: bool, sources: Any, supervised: torch.Tensor, values: torch.Tensor) -> None:
        sums = self._training_sums if training else self._evaluation_sums
        values = values.to(sums.device)
        sums[:, -1] += values.sum(1)
        if sources is not None and self._sources:
            sums.index_add_(1, sources[:, 1:].to(sums.device)[supervised.to(sums.device)], values)

    def _take_means(self, sums: torch.Tensor, key: str) -> dict[str, float]:
        """Return the means over all ranks since the last call, for the sources that were seen."""
        losses, weights = self.accelerator.gather(sums[None]).sum(0).tolist()
        sums.zero_()
        names = [*(f"{key}/{name}" for name in self._sources), key]
        return {name: loss / weight for name, loss, weight in zip(names, losses, weights, strict=True) if weight}


def _weights(batch: dict[str, Any]) -> torch.Tensor:
    """Return the weights of the tokens that are predicted: all but each row's first."""
    supervised: torch.Tensor = batch["labels"][:, 1:] != MASKED
    return supervised * batch["loss_weights"][:, 1:].float() if "loss_weights" in batch else supervised.float()
