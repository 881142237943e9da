# The default on a GPU: the same search at full length, which affords a larger network.
base: cpu
search: {epochs: 8}
train: {epochs: 112, lr: 0.02, frozen_stem: 0, fold_stem: false}
