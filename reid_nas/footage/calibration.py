"""A site's threshold, from tracks that share a frame and so are surely different people."""

from dataclasses import replace

import numpy as np

from reid_nas.data.training_set import TrainingSet
from reid_nas.footage.association import cosines_of, sharing_a_frame
from reid_nas.models.network import Network
from reid_nas.models.site import Site
from reid_nas.retrieval.centres import evenly_chosen, unit
from reid_nas.retrieval.embedder import embed_crops, embedder_of
from reid_nas.retrieval.thresholds import threshold_at

_SHARE_SET_ASIDE, _FALSE_ACCEPTS = 0.15, 0.01
_CROPS_PER_TRACK, _MOST_CROPS = 12, 6000


def latest_tracks(data: TrainingSet) -> list[str]:
    """Of each camera. Unlike a random draw, they share frames with each other."""
    if data.spans is None:
        return []
    first, names = np.unique(data.pids, return_index=True)[1], []
    for camera in np.unique(data.camids):
        own = first[data.camids[first] == camera]
        own = own[np.argsort(data.spans[own, 0], kind="stable")]
        names += [data.people[pid] for pid in data.pids[own[len(own) - int(_SHARE_SET_ASIDE * len(own)) :]]]
    return names


def calibrated(network: Network, data: TrainingSet) -> Site:
    """The network's site, with thresholds if `data` has enough strangers."""
    data = data.first_people(4 * _MOST_CROPS)
    chosen = evenly_chosen(data.pids, _CROPS_PER_TRACK)[:_MOST_CROPS]
    if data.spans is None or (data.num_identities == len(data.pids) and np.isinf(data.spans).any()):
        return network.site  # of bare crops with no frames, any two may be one person
    pairs = sharing_a_frame(data.camids[chosen], data.spans[chosen])
    pairs = pairs[:, data.pids[chosen[pairs[0]]] != data.pids[chosen[pairs[1]]]]
    embedder = embedder_of(network, data.size, next(network.parameters()).device)
    images = [data.images[row] for row in data.rows[chosen]]
    cameras = [data.camera_names[camera] for camera in data.camids[chosen]]
    together, by_camera = (
        threshold_at(cosines_of(unit(features), pairs), _FALSE_ACCEPTS)
        for features in (embedder(images), embed_crops(embedder, images, cameras))
    )
    return replace(
        network.site,
        threshold=together and min(1.0, together),
        camera_threshold=by_camera and min(1.0, by_camera),
    )
