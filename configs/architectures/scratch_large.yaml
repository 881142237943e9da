# From scratch, at 2.17 of market_10min's latency: 76.8 held-out mAP on Market-1501 after 1,000 steps.
version: 3
stem: {channels: 48}
stages:
  - {channels: 48, cells: [{operation: [inverted_residual]}]}
  - {channels: 128, entry: conv, cells: [{operation: [inverted_residual], attention: [channel]}, {operation: [inverted_residual], attention: [channel]}, {operation: [inverted_residual], attention: [channel]}]}
head: {channels: 384, stripes: 6, features: 384, groups: 2}
input: [192, 64]
