# From scratch, at 0.85 of market_10min's latency: 73.0 held-out mAP on Market-1501 after 1,000 steps.
version: 3
stages:
  - {channels: 32, cells: [{operation: [inverted_residual]}]}
  - {channels: 96, entry: conv, cells: [{operation: [inverted_residual], attention: [channel]}, {operation: [inverted_residual], attention: [channel]}, {operation: [inverted_residual], attention: [channel]}]}
head: {channels: 256, stripes: 4, features: 384, groups: 2}
input: [160, 48]
