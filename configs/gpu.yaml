# The default on a GPU: the same search at full length, which affords a larger network.
base: cpu
augment: {erase: 0.75, erase_area: 0.4}
search: {epochs: 4}
train: {epochs: 80, lr: 0.02}
