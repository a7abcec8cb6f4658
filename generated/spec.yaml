# The signatures whose generated sources are kept here for reading. `make generated` refreshes them.
optimizer: [lion, rowwise_adagrad, lamb]
pooling: sum
dims: [17, 64]
targets: [cpu, cuda]
