# The default on a CPU: ten minutes on a few cores, from an ImageNet MobileNetV3.
augment: {cameras: 0.08, erase: 0.75}
loss: {retrieval: 0.5}  # with two groups of features, about a point better than 1 with four
train: {fold_stem: true}
