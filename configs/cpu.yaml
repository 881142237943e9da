# The default on a CPU: ten minutes on a few cores, from an ImageNet MobileNetV3.
augment: {warp: 0.6, cameras: 0.1, erase: 0.5}
loss: {retrieval: 0.5}  # with two groups of features, about a point better than 1 with four
train: {fold_stem: true, refit_projection: true}
