# What `compress` uses: ten minutes on a CPU, with time left to score and time the original.
base: cpu
search: {minutes: 1}
train: {minutes: 8}
