# The whole job in about two minutes, with no download. With no --data it runs on generated pedestrians.
base: scratch
data: {validation: 0.1}
search: {minutes: 0.4}
train: {minutes: 1}
