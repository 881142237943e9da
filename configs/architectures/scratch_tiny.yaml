# From scratch, at 0.29 of market_10min's latency: 67.5 held-out mAP on Market-1501 after 1,000 steps.
version: 3
stem: {channels: 24}
stages:
  - {channels: 24, cells: [{operation: [inverted_residual]}]}
  - {channels: 64, entry: conv, cells: [{operation: [inverted_residual], attention: [channel]}, {operation: [inverted_residual], attention: [channel]}]}
head: {channels: 192, stripes: 8, features: 384, groups: 2}
input: [128, 32]
