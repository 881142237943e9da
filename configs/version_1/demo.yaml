# The whole job in about two minutes. With no --data it runs on generated pedestrians.
search: {minutes: 0.4}
train: {minutes: 1}
