# The default on a GPU: the same search at full length, which affords a larger network.
base: cpu
augment: {erase: 0.75, erase_area: 0.4}
search: {epochs: 4}
train: {epochs: 100, lr: 0.02, frozen_stem: 0, fold_stem: false}
