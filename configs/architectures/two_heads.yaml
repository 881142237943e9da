# For training from scratch at 256x128, with CDNet's heads: a global one, and two stripes on the stage before.
version: 3
input: [256, 128]
stem: {kind: conv, channels: 64}
stages:
  - {channels: 96, cells: [&cell {operation: multi_scale, attention: channel}, *cell]}
  - {channels: 224, entry: pool, cells: [*cell, *cell, *cell]}
  - {channels: 384, entry: pool, cells: [*cell, *cell, *cell]}
head: {channels: 512, scale: true}
extra_heads: [{earlier: true, channels: 256, stripes: 2, groups: 2, scale: true}]
