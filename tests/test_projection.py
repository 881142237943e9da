"""The head's projection, as it is refitted after training."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.linalg import eigh
from support import TINY, arch_of, cli

import reid_nas
from reid_nas.training.projection import discriminant_projection


def cosines(points):
    unit = F.normalize(torch.as_tensor(points).float())
    return unit @ unit.T


def test_the_projection_solves_the_generalised_eigenproblem_of_lda():
    rng, pids = np.random.default_rng(0), np.repeat(np.arange(30), 6)
    inputs = rng.normal(size=(30, 12))[pids] + rng.normal(size=(180, 12)) * np.geomspace(0.1, 9, 12)
    camids = np.tile(np.arange(3), 60)
    inputs += 3 * rng.normal(size=(3, 12))[camids]
    inputs, learnt = inputs - inputs.mean(0), rng.normal(size=(4, 12))
    outputs = inputs @ learnt.T
    joined = np.hstack([inputs, outputs * 0.5 * np.linalg.norm(inputs) / np.linalg.norm(outputs)])
    within = np.mean([np.cov(joined[pids == pid].T, bias=True) for pid in range(30)], axis=0)
    # Each person is seen equally often by each camera, so the cameras' plain means are their shifts.
    shifts = np.cov([joined[camids == camid].mean(0) for camid in range(3)], rowvar=False, bias=True)
    shrunk = within + 10 * shifts + 15 * np.trace(within) / 16 * np.eye(16)
    wanted = joined @ eigh(np.cov(joined.T), shrunk)[1][:, -4:]

    found = discriminant_projection(
        torch.tensor(inputs + 5).float(),
        torch.tensor(pids),
        torch.tensor(camids),
        torch.tensor(learnt).float(),
    )
    torch.testing.assert_close(cosines(inputs @ found.numpy().T), cosines(wanted), atol=1e-3, rtol=0)


def test_a_refitted_model_is_centred_and_keeps_each_persons_images_closer(people, tmp_path, untimed):
    arch = arch_of({}, {})
    head = arch.head.model_copy(update={"features": 8, "stripes": 4})
    arch.model_copy(update={"head": head}).save(tmp_path / "arch.json")
    images = sorted((people / "bounding_box_train").iterdir())
    pids = torch.tensor([int(image.name[:4]) for image in images])
    margins = {}
    for refits in (False, True):
        words = *TINY, "train.steps=3", f"train.refit_projection={refits}"
        out = tmp_path / str(refits)
        assert (
            cli("train", "--data", people, "--arch", tmp_path / "arch.json", "--out", out, *words).status == 0
        )
        features = reid_nas.Embedder.load(out)(images)
        similar, same = cosines(features - features.mean(0)), pids[:, None] == pids
        margins[refits] = similar[same].mean() - similar[~same].mean()
    assert margins[True] > margins[False] + 0.02
    assert np.linalg.norm(features.mean(0)) < 0.3 * np.linalg.norm(features, axis=1).mean()
