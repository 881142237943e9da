# For cameras that training never sees: the light varies in training, and nothing is erased.
augment: {erase: 0, brightness: 0.25, tint: 0.05}
loss: {retrieval: 0, triplet: 1}  # the contrastive loss fits the source's cameras too well
train: {fold_stem: true}
