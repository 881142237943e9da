# An ImageNet network down to its first stage at a stride of 16. model.backbone names another.
version: 3
input: [128, 64]
stem: {kind: template, backbone: mobilenetv3_large_100.ra_in1k}
stages: [&stage {cells: [{operation: skip}]}, *stage, *stage]
head: {channels: 256, pool: max, stripes: 4, features: 256, groups: 2}
