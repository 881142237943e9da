# What `run --from` and `compress` use: ten minutes on a CPU, short fits of each start included.
base: cpu
augment: {cameras: 0.15, erase: 0.2}
search: {minutes: 0.7, max_cost: 2.1}  # a site has few images, so it gains more from pixels than from steps
train: {minutes: 4}
