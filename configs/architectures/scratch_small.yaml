# From scratch, at 0.48 of market_10min's latency: 70.8 held-out mAP on Market-1501 after 1,000 steps.
version: 3
stages:
  - {channels: 32, cells: [{operation: [inverted_residual]}]}
  - {channels: 80, entry: conv, cells: [{operation: [inverted_residual], attention: [channel]}, {operation: [inverted_residual], attention: [channel]}]}
head: {channels: 256, stripes: 6, features: 384, groups: 2}
input: [192, 32]
