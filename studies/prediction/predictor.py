"""A stored classifier, run on batches of decoded files. B images, K classes."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from pmoe import folders
from pmoe.data.augment import normalise, to_model_size
from pmoe.data.decoding import DecodedFiles
from pmoe.engine.checkpoints.export import open_network
from pmoe.engine.runtime.backend_flags import tune
from pmoe.engine.training.classification import logits_of, probabilities
from pmoe.engine.training.scores import distinct
from pmoe.errors import UserError
from pmoe.models.layer import moe_layers
from pmoe.studies.overlays import draw_routing, watching_routers
from pmoe.studies.prediction.outputs import Output, Prediction

DRAWINGS = folders.Output("routing", in_one_go=True, option="--draw ")


class Predictor:
    def __init__(self, folder: Path, best: bool, trust_code: bool, top: int) -> None:
        network, description = open_network(folder, best, trust_code)
        if not description.classifies:
            raise UserError(
                f"{folder} was not trained to classify; open it with pmoe.load, and call it as its task did"
            )
        self.info, self.sigmoid, self.top = description.data, description.sigmoid, top
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        tune(self.device)
        self.network, self.drawn = network.to(self.device).requires_grad_(False), 0

    def run(
        self, batches: Iterable[DecodedFiles], total: int, outputs: Sequence[Output], draw: Path | None
    ) -> int:
        """Gives the number of files that could not be read."""
        skipped = 0
        with ExitStack() as stack, torch.inference_mode():
            if draw:
                if not moe_layers(self.network):
                    raise UserError("this model has no experts, and so no routing to draw; drop --draw")
                stack.enter_context(folders.claim(draw, DRAWINGS))
            # A batch job's log gets a line now and then.
            seconds = 0.5 if sys.stderr.isatty() else 20
            bar = stack.enter_context(tqdm(total=total, unit="image", mininterval=seconds, delay=seconds))
            for paths, stored, faults in batches:
                for fault in faults:
                    bar.write(f"pmoe: {fault}", sys.stderr)
                skipped += len(faults)
                if paths:
                    predictions = self._predict(paths, torch.from_numpy(stored), draw)
                    for output in outputs:
                        output(predictions)
                bar.update(len(paths) + len(faults))
        return skipped

    def _predict(self, paths: list[str], stored: Tensor, draw: Path | None) -> list[Prediction]:
        images = to_model_size(stored, self.info)
        with watching_routers(self.network if draw else torch.nn.Identity()) as routed:
            logits_BK = logits_of(self.network, normalise(images.to(self.device), self.info))
        found = self._attributes(logits_BK) if self.info.multi_label else self._classes(logits_BK)
        predictions = [{"image": path, **own} for path, own in zip(paths, found, strict=True)]
        if draw:
            if not (layers := routed(images)):
                raise UserError(
                    "this model routes windows of an image apart, which cannot be drawn; drop --draw"
                )
            for row, prediction in enumerate(predictions):
                # Numbered, as files in several folders may have one name.
                self.drawn += 1
                prediction["routing"] = str(
                    file := draw / f"{self.drawn:06d}-{Path(paths[row]).stem[:50]}.png"
                )
                draw_routing(images, layers, row).save(file, compress_level=1)
        return predictions

    def _classes(self, logits_BK: Tensor) -> list[Prediction]:
        labels = logits_BK.topk(min(self.top, len(self.info.classes))).indices
        shares = probabilities(logits_BK, self.sigmoid).gather(1, labels)
        found = []
        for its_shares, its_labels in zip(shares.tolist(), labels.tolist(), strict=True):
            top = [
                {"class": self.info.classes[label], "probability": round(share, 6)}
                for label, share in zip(its_labels, its_shares, strict=True)
            ]
            found.append({**top[0], "top": top})
        return found

    def _attributes(self, logits_BK: Tensor) -> list[Prediction]:
        names = distinct(self.info.classes)
        return [
            {
                "attributes": [name for name, has in zip(names, present, strict=True) if has],
                "probabilities": {name: round(share, 6) for name, share in zip(names, shares, strict=True)},
            }
            for present, shares in zip((logits_BK > 0).tolist(), logits_BK.sigmoid().tolist(), strict=True)
        ]
