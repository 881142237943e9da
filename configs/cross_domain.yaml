# For cameras that training never sees: colours vary in training, and paths are judged on restyled images.
model: {space: cross_domain, width: 1}
augment: {erase: 0, brightness: 0.3, contrast: 0.3, saturation: 0.3, tint: 0.1}
search: {restyle: 0.4}
