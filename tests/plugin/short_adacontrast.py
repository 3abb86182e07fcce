"""AdaContrast (Chen et al., CVPR 2022), as short as the public names allow."""

import torch
from torch.nn import functional as F

from sfda_engine import Manifest, Stream, hookimpl
from sfda_engine.functional import diversity_loss, nearest_rows


class AdaContrast:
    def __init__(self, settings):
        self.banks = {}

    @hookimpl
    def state(self):
        return self.banks

    @hookimpl
    def stages(self, setup):
        streams = {"target": Stream(data="target", views=("crop", "strong", "strong"))}
        trains = ("backbone", "neck", "classifier")
        return [setup.adapt_stage(streams=streams, trains=trains, teacher=0.99, cosine=True)]

    @hookimpl
    def start_stage(self, context):
        units, scores = F.normalize(context.target.features), context.target.probabilities
        self.banks.update(units=units, scores=scores.clone(), keys=units.clone())
        self.banks["labels"] = scores.argmax(dim=1)

    @hookimpl
    def losses(self, step):
        banks, rows, (weak, query, key) = self.banks, step.batch().rows, step.batch().views
        with torch.no_grad():
            near = nearest_rows(F.normalize(step.forward(weak).features), banks["units"], 10)
        labels, student = banks["scores"][near].mean(dim=1).argmax(dim=1), step.forward(query)
        queries, keys = F.normalize(student.features), F.normalize(step.teacher(key).features)
        alike = labels[:, None] == banks["labels"]
        negatives = (queries @ banks["keys"].T.clone()).masked_fill(alike, -torch.inf)
        logits = torch.cat([(queries * keys).sum(dim=1, keepdim=True), negatives], dim=1) / 0.07
        taught = step.teacher(weak)
        banks["units"][rows] = F.normalize(taught.features)
        banks["scores"][rows] = taught.probabilities
        banks["keys"][rows], banks["labels"][rows] = keys, labels
        return {
            "pseudo_label": F.cross_entropy(student.logits, labels),
            "contrast": -logits.log_softmax(dim=1)[:, 0].mean(),
            "diversity": diversity_loss(student.probabilities, step.class_prior),
        }


TERMS = ("pseudo_label", "contrast", "diversity")
MANIFEST = Manifest(summary="AdaContrast.", factory=AdaContrast, needs=("pixels",), terms=TERMS)
