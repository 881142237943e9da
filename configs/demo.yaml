# The whole job in about two minutes. With no --data it runs on generated pedestrians.
data: {validation: 0.1}
search: {minutes: 0.4}
train: {minutes: 1}
