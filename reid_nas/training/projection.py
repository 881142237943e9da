"""Refits a trained head's projection by linear discriminant analysis (LDA).

The projection that training leaves keeps only what tells the training people apart. The pooled features
before it hold more, which helps with other people and cameras. The new projection costs the same to run.
"""

from contextlib import ExitStack

import torch
from torch import Tensor

from reid_nas.data.augmentation import ONLY_FLIPS
from reid_nas.data.batches import Batches
from reid_nas.data.training_set import TrainingSet
from reid_nas.models.head import Branch
from reid_nas.models.network import Network

_BATCH_SIZE, _IMAGES_PER_PERSON = 64, 4
_MOST_BATCHES, _MOST_EPOCHS = 80, 2
_SHRINKAGE = 15.0
"""Added to each variance within a person, as a multiple of their mean. From 7 to 20 it matters little."""
_LEARNT_SCALE = 0.5
"""The spread of the learnt features, relative to the pooled ones. Long trainings overfit the former."""
_CAMERA_WEIGHT = 10.0
"""How many more times the shifts between cameras count, since the other people will show them too."""
_TINY = 1e-8


@torch.no_grad()
def refitted_projections(network: Network, data: TrainingSet, seed: int) -> dict[str, Tensor]:
    """Return each linear projection's new weights and its neck's statistics, as part of a state dict."""
    branches = {
        name: branch
        for name, branch in network.named_modules()
        if isinstance(branch, Branch) and branch.spec.ends_in_projection
    }
    if not branches:
        return {}
    pooled, pids, camids = _pooled_features(network, [*branches.values()], data, seed)
    state = {}
    for (name, branch), inputs in zip(branches.items(), pooled, strict=True):
        if len(inputs) < branch.dim:  # too few images to choose that many directions
            continue
        old = branch.project.get_parameter("weight").cpu()
        deviations = (branch.neck.get_buffer("running_var").cpu() + branch.neck.eps).sqrt()
        new = discriminant_projection(inputs, pids, camids, old / deviations[:, None])
        new *= old.norm() / (new.norm() + _TINY)  # so that the usual learning rate still suits it
        variances, means = torch.var_mean(inputs @ new.T, dim=0)
        state[f"{name}.project.weight"], state[f"{name}.neck.running_mean"] = new, means
        # One variance for all the features, so that the neck leaves their cosines as they are.
        state[f"{name}.neck.running_var"] = variances.mean().repeat(len(means))
    return state


def _pooled_features(
    network: Network, branches: list[Branch], data: TrainingSet, seed: int
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Return what each branch projects for a sample of the images, with each image's person and camera."""
    device = next(network.parameters()).device
    batches = Batches(
        data, ONLY_FLIPS, batch_size=_BATCH_SIZE, instances=_IMAGES_PER_PERSON, seed=(seed, 5), device=device
    )
    seen: dict[torch.nn.Module, list[Tensor]] = {branch.project: [] for branch in branches}
    pids, camids = [], []
    with ExitStack() as hooks:
        for layer in seen:
            hook = layer.register_forward_pre_hook(lambda layer, inputs: seen[layer].append(inputs[0]))
            hooks.enter_context(hook)
        for step in range(min(_MOST_BATCHES, _MOST_EPOCHS * len(batches))):
            batch = batches.at(step)
            network.eval()(batch["img"])
            pids.append(batch["pid"])
            camids.append(batch["camid"])
    pooled = [torch.cat(inputs).cpu() for inputs in seen.values()]
    return pooled, torch.cat(pids).cpu(), torch.cat(camids).cpu()


def discriminant_projection(inputs: Tensor, pids: Tensor, camids: Tensor, learnt: Tensor) -> Tensor:
    """Return a projection that damps what varies within a person, and keeps what then varies most.

    Args:
        inputs: [images, channels]
        pids: [images]
        camids: [images]
        learnt: [features, channels], the projection from training. Its outputs are appended to the inputs,
            so that what it has learnt is not lost.
    """
    inputs = inputs - inputs.mean(0)
    outputs = inputs @ learnt.T
    output_scale = _LEARNT_SCALE * inputs.norm() / (outputs.norm() + _TINY)
    to_joined = torch.cat([torch.eye(inputs.shape[1]), output_scale * learnt.T], dim=1)
    joined = inputs @ to_joined

    residuals = joined - _group_means(joined, pids)
    within, camera_shifts = _covariance(residuals), _covariance(_group_means(residuals, camids))
    variances, axes = torch.linalg.eigh(within + _CAMERA_WEIGHT * camera_shifts)
    whitening = axes * (variances.clamp_min(0) + _SHRINKAGE * within.diagonal().mean() + _TINY).rsqrt()
    strongest = torch.linalg.eigh(_covariance(joined @ whitening)).eigenvectors[:, -len(learnt) :]
    projection = to_joined @ whitening @ strongest

    # A rotation changes no cosine. This one lies nearest to the learnt features, so the new ones also have
    # about equal variances. BatchNorm needs that if the model is adapted or trained further.
    left, _, right = torch.linalg.svd((inputs @ projection).T @ outputs)
    return right.T @ left.T @ projection.T


def _group_means(points: Tensor, labels: Tensor) -> Tensor:
    """Return, for each point, the mean of the points that have its label."""
    _, groups, counts = labels.unique(return_inverse=True, return_counts=True)
    sums = points.new_zeros(len(counts), points.shape[1]).index_add_(0, groups, points)
    return (sums / counts[:, None])[groups]


def _covariance(centred: Tensor) -> Tensor:
    return centred.T @ centred / len(centred)
