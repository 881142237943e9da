# The whole job in about two minutes, with no download. With no --data it runs on generated pedestrians.
base: cpu
model: {space: demo}
augment: {erase: 0.2}
data: {validation: 0.1}
search: {minutes: 0.6}
train: {minutes: 0.8}
