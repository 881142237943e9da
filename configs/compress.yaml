# What `run --from` and `compress` use: ten minutes on a CPU, short fits of each start included.
base: cpu
augment: {cameras: 0.15, erase: 0.2}
search: {minutes: 0.7}
train: {minutes: 4}
starts: {share: 0.8}
