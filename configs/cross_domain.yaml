# For cameras that training never sees: the light varies in training, and paths are judged on restyled images.
model: {space: cross_domain}
augment: {erase: 0, brightness: 0.25, tint: 0.05}
loss: {retrieval: 0, triplet: 1}  # the retrieval loss fits the source's cameras too well
search: {restyle: 0.25, time_weight: 0.04}  # instance norm is slow, and worth it here
