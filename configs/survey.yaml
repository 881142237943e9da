# Measures networks all along the front, for later searches to start from. Use it with `search`.
data: {validation: 0.2}
search: {strategy: trials, trials: 40, trial_steps: 1000, supernet: false}
train: {steps: 1000, validate_every: 0}
